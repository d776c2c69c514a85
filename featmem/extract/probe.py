"""What a network answered to one fixed image when it was sealed.

A memory holds the weights of timm's networks but not their code, which an upgrade can change.
"""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Self

import torch
from torch import Tensor, nn

from featmem.extract.taps import Tap, read_tap
from featmem.recipe import Recipe

_VALUES = 256
_MAX_ERROR = 0.01
"""A relative distance: far above float32's differences between CPUs, and below the fast paths'."""


@dataclass(frozen=True)
class Probe:
    values: list[float]
    timm: str
    torch: str

    @classmethod
    def of(cls, network: nn.Module, tap: Tap, recipe: Recipe) -> Self:
        with torch.no_grad():
            feature = read_tap(network, tap, fixed_image(recipe)).flatten()
        places = torch.arange(_VALUES) * (len(feature) - 1) // (_VALUES - 1)
        return cls(feature[places].tolist(), version("timm"), version("torch"))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def agrees_with(self, other: "Probe") -> bool:
        mine, theirs = torch.tensor([self.values, other.values], dtype=torch.float64)
        return bool((mine - theirs).norm() <= _MAX_ERROR * mine.norm())


def fixed_image(recipe: Recipe) -> Tensor:
    """Part of the stored format, and so not drawn from torch's generator, which may change."""
    places = torch.arange(len(recipe.mean) * recipe.size**2)
    return (places**2 % 251 / 125 - 1).view(1, -1, recipe.size, recipe.size)
