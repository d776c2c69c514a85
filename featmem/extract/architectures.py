"""A description from which a network can be built with no network connection."""

import json
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import nn

from featmem.errors import InputError, UsageError
from featmem.extract.resnet import ResNet
from featmem.extract.taps import is_vision_transformer
from featmem.extract.weights import Tensors, weights_of

_CLASSIFIERS = ("fc", "head", "classifier")


@dataclass(frozen=True)
class Architecture:
    family: Literal["resnet", "vit", "timm"]
    arguments: dict[str, Any] = field(default_factory=dict)
    """Those of the family's constructor, as JSON values."""
    timm_name: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def load(self, tensors: Tensors, name: str) -> nn.Module:
        """The network without its classifier, holding exactly these weights, in float32."""
        # Construction draws random weights, which must not disturb the caller's seed.
        with torch.random.fork_rng(devices=[]):
            network = self._construct(name)
        expected = weights_of(network)
        if problem := _mismatch(expected, tensors, _classifier_prefixes(network)):
            raise InputError(
                f"These weights are not those of {name}: {problem}. "
                "Name the --backbone that they belong to, or give other --weights."
            )
        network.load_state_dict({key: tensors[key] for key in expected}, strict=False)
        return network.eval().requires_grad_(False)

    def _construct(self, name: str) -> nn.Module:
        if self.family == "resnet":
            return ResNet(**self.arguments)
        import timm  # Slow, so only the backbones that need it pay for it.

        arguments = self.arguments | {"num_classes": 0}
        if self.family == "vit":
            arguments["norm_layer"] = partial(nn.LayerNorm, eps=arguments.pop("norm_eps"))
            construct = partial(timm.models.VisionTransformer, weight_init="skip")
        elif timm.is_model(self.timm_name):
            # Unlike create_model, an entry point takes no checkpoint from a hub's configuration.
            construct = partial(timm.models.model_entrypoint(self.timm_name), pretrained=False)
        else:
            raise InputError(f"{name} needs timm's {self.timm_name}. Install a newer timm.")
        try:
            network: nn.Module = construct(**arguments)
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"timm cannot build {name} ({error}). Try a newer timm.") from error
        return network


def fit_to_size(network: Any, size: int) -> None:
    """Resample a vision transformer's position embedding for pictures of another size.

    The result varies in its last bits between CPUs, so it is never what is hashed or sealed.
    """
    if not is_vision_transformer(network):
        return
    from timm.layers import PatchEmbed, resample_abs_pos_embed

    patches = network.patch_embed
    if not isinstance(patches, PatchEmbed) or network.pos_embed is None:
        return
    side, trained_grid = patches.patch_size[0], patches.grid_size
    if size % side and size != patches.img_size[0]:
        raise UsageError(
            f"This backbone cuts pictures into patches of {side} pixels, so --size must be a "
            f"multiple of {side}, such as {max(size // side, 1) * side}."
        )
    patches.set_input_size(img_size=(size, size))
    positions = resample_abs_pos_embed(
        network.pos_embed,
        new_size=patches.grid_size,
        old_size=trained_grid,
        num_prefix_tokens=0 if network.no_embed_class else network.num_prefix_tokens,
        antialias=False,  # As DINOv2 was trained.
    )
    network.pos_embed = nn.Parameter(positions, requires_grad=False)


def _classifier_prefixes(network: nn.Module) -> tuple[str, ...]:
    own = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    names = (own,) if isinstance(own, str) else own
    return tuple(f"{name}." for name in (*_CLASSIFIERS, *names))


def _mismatch(expected: Tensors, given: Tensors, classifiers: tuple[str, ...]) -> str | None:
    for name, tensor in expected.items():
        if name not in given:
            return f"{name} is missing"
        if given[name].shape != tensor.shape:
            return f"{name} has the shape {list(given[name].shape)}, not {list(tensor.shape)}"
    for name in sorted(given.keys() - expected.keys()):
        if not name.startswith(classifiers) and not name.endswith("num_batches_tracked"):
            return f"it has no place for {name}"
    return None
