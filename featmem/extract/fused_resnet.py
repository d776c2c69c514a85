"""A ResNet's tap, with BatchNorm folded in and one kernel for each convolution."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from featmem.extract.kernels import Convolution, Target
from featmem.extract.resnet import STAGES, Block, ResNet
from featmem.extract.taps import POOLED, STATS, Tap, pool, statistics


class FusedResNet:
    """Normalised channels-last images to float32 features. Calls may overlap."""

    def __init__(self, network: ResNet, tap: Tap, size: int, target: Target) -> None:
        self._tap, self._dtype = tap.name, target.dtype
        self._stem = _fold(network.conv1, network.bn1, size, target)
        side = (self._stem.output_side + 1) // 2
        self._stages: list[list[_FusedBlock]] = []
        for name in STAGES[: STAGES.index(tap.name) + 1] if tap.name in STAGES else STAGES:
            self._stages.append([])
            for block in getattr(network, name):
                self._stages[-1].append(fused := _FusedBlock(block, side, target))
                side = fused.output_side

    def __call__(self, images: Tensor) -> Tensor:
        maps = _max_pool(self._stem(images.to(self._dtype), relu=True))
        moments = []
        for stage in self._stages:
            for block in stage:
                maps = block(maps)
            if self._tap == STATS:
                moments.append(statistics(maps.flatten(2).transpose(1, 2)))
        if self._tap == STATS:
            return torch.cat(moments, dim=1)
        return pool(maps.float()) if self._tap == POOLED else maps.float()


class _FusedBlock:
    def __init__(self, block: Block, side: int, target: Target) -> None:
        self._downsample = None
        if len(block.downsample):
            self._downsample = _fold(block.downsample[0], block.downsample[1], side, target)
        self._steps = []
        for convolution, norm in block.steps():
            self._steps.append(_fold(convolution, norm, side, target))
            side = self._steps[-1].output_side
        self.output_side = side

    def __call__(self, maps: Tensor) -> Tensor:
        shortcut = self._downsample(maps, relu=False) if self._downsample else maps
        for step in self._steps[:-1]:
            maps = step(maps, relu=True)
        return self._steps[-1].add_to(shortcut, maps)


def _fold(convolution: Any, norm: Any, side: int, target: Target) -> Convolution:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = convolution.weight * scale[:, None, None, None]
    bias = norm.bias - norm.running_mean * scale
    return Convolution(weight, bias, convolution.stride[0], convolution.padding[0], side, target)


def _max_pool(maps: Tensor) -> Tensor:
    return functional.max_pool2d(maps, 3, stride=2, padding=1)
