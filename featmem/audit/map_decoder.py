"""A small convolutional network that learns to turn feature maps back into pictures."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from featmem.audit.algebra import Features, Floats
from featmem.extract.devices import choose_device

EPOCHS = 6
BATCH = 8
LEARNING_RATE = 3e-3
DETAIL_WEIGHT = 0.5

_GRID = 28
"""The side of the grid on which the last two convolutions work."""
_WIDTH = 48
_SCALED_ON = 128


def decode_maps(
    features: Features, pictures: Floats, device: str | None, progress: Callable[[float], None]
) -> Floats:
    """Like `decoders.decode`, for pictures from which their mean was taken."""
    target, known = choose_device(device), len(pictures)
    maps, originals = torch.from_numpy(features), torch.from_numpy(pictures)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network = _Decoder(maps[: min(known, _SCALED_ON)].float(), pictures.shape[1]).to(target)
        batches = [
            rows for _ in range(EPOCHS) for rows in torch.split(torch.randperm(known), BATCH)
        ]
        optimiser = torch.optim.AdamW(network.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, LEARNING_RATE, len(batches), pct_start=0.1
        )
        for done, rows in enumerate(batches, start=1):
            optimiser.zero_grad()
            torch.autograd.backward(
                _loss(network(maps[rows].to(target)), originals[rows].to(target))
            )
            optimiser.step()
            schedule.step()
            progress(done / len(batches))
    with torch.no_grad():
        return np.concatenate(
            [network(part.to(target)).cpu() for part in torch.split(maps[known:], BATCH)]
        )


def _loss(rebuilt: Tensor, originals: Tensor) -> Tensor:
    """Detail has a term of its own: brightness is most of the error, but identifies no one."""
    likeness = functional.cosine_similarity(_detail(rebuilt), _detail(originals)).mean()
    return functional.l1_loss(rebuilt, originals) - DETAIL_WEIGHT * likeness


def _detail(pictures: Tensor) -> Tensor:
    side = pictures.shape[1]
    places = torch.arange(side, device=pictures.device)
    near = ((places[:, None] - places).abs() <= 4).float()
    blur = near / near.sum(dim=1, keepdim=True)
    return (pictures - blur @ pictures @ blur.T).flatten(1)


class _Decoder(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, sample: Tensor, side: int) -> None:
        super().__init__()
        _, channels, rows, _ = sample.shape
        deviation, mean = torch.std_mean(sample, dim=(0, 2, 3), keepdim=True)
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation + 0.01 * deviation.mean() + 1e-6)
        up, down = min(math.ceil(_GRID / rows), 4), max(rows // _GRID, 1)
        self.spread = nn.Sequential(
            nn.Conv2d(channels, 128, down, stride=down),
            nn.ReLU(),
            nn.Conv2d(128, _WIDTH * up**2, 1),
            nn.PixelShuffle(up),
        )
        self.place = nn.Parameter(torch.zeros(1, _WIDTH, _GRID, _GRID))
        self.paint = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_WIDTH, (side // _GRID) ** 2, 3, padding=1),
            nn.PixelShuffle(side // _GRID),
        )

    def forward(self, maps: Tensor) -> Tensor:
        standard = (maps.float() - self.mean) / self.deviation
        spread = self.spread(standard.contiguous(memory_format=torch.channels_last))
        grid = functional.interpolate(spread, (_GRID, _GRID), mode="nearest-exact")
        painted: Tensor = self.paint(grid + self.place)
        return 0.1 * painted[:, 0]
