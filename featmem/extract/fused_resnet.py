"""A ResNet's tap, with BatchNorm folded in and one kernel for each convolution."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from featmem.extract.kernels import Convolution, Target
from featmem.extract.resnet import STAGES, Block, ResNet
from featmem.extract.taps import POOLED, STATS, Statistics, Tap, pool, statistics
from featmem.extract.winograd import WinogradConvolution


class FusedResNet:
    """Normalised channels-last images to float32 features. Calls may overlap."""

    def __init__(
        self,
        network: ResNet,
        tap: Tap,
        size: int,
        target: Target,
        statistics: Statistics = statistics,
    ) -> None:
        self._tap, self._statistics = tap.name, statistics
        stem_target, first_target = _early_targets(network, tap, target)
        self._pixel_dtype = stem_target.dtype
        weight, bias = _folded(network.conv1, network.bn1)
        weight = _round_keeping_sums(weight, self._pixel_dtype)
        self._stem = Convolution(weight, bias, 2, 3, size, stem_target)
        side = (self._stem.output_side + 1) // 2
        self._stages: list[list[_FusedBlock]] = []
        for name in STAGES[: STAGES.index(tap.name) + 1] if tap.name in STAGES else STAGES:
            self._stages.append([])
            stage_target = first_target if name == STAGES[0] else target
            for block in getattr(network, name):
                self._stages[-1].append(fused := _FusedBlock(block, side, stage_target))
                side = fused.output_side

    def __call__(self, images: Tensor) -> Tensor:
        maps = _max_pool(self._stem(images.to(self._pixel_dtype), relu=True))
        moments = []
        for stage in self._stages:
            for block in stage:
                maps = block(maps)
            if self._tap == STATS:
                moments.append(self._statistics(maps.flatten(2).transpose(1, 2)))
        if self._tap == STATS:
            return torch.cat(moments, dim=1)
        return pool(maps.float()) if self._tap == POOLED else maps.float()


class _FusedBlock:
    def __init__(self, block: Block, side: int, target: Target) -> None:
        self._dtype = target.dtype
        self._downsample = None
        if len(block.downsample):
            self._downsample = _fuse(block.downsample[0], block.downsample[1], side, target)
        self._steps = []
        for convolution, norm in block.steps():
            self._steps.append(_fuse(convolution, norm, side, target))
            side = self._steps[-1].output_side
        self.output_side = side

    def __call__(self, maps: Tensor) -> Tensor:
        maps = maps.to(self._dtype)
        shortcut = self._downsample(maps, relu=False) if self._downsample else maps
        for step in self._steps[:-1]:
            maps = step(maps, relu=True)
        return self._steps[-1].add_to(shortcut, maps)


def _early_targets(network: Any, tap: Tap, target: Target) -> tuple[Target, Target]:
    """The precision of the stem and of the first stage, where bfloat16 can be too coarse.

    Faint texture on a flat background drowns in its rounding. A narrow ResNet's statistics
    average that away; its other taps need an exact stem, and bottlenecks a first stage too.
    """
    if target.dtype != torch.bfloat16:
        return target, target
    exact = replace(target, dtype=torch.float32)
    if network.layer1[0].bottleneck:
        return exact, exact
    return target if tap.name == STATS else exact, target


def _fuse(
    convolution: Any, norm: Any, side: int, target: Target
) -> Convolution | WinogradConvolution:
    weight, bias = _folded(convolution, norm)
    stride, padding = convolution.stride[0], convolution.padding[0]
    winograd = WinogradConvolution.if_it_pays(weight, bias, side, target) if stride == 1 else None
    return winograd or Convolution(weight, bias, stride, padding, side, target)


def _folded(convolution: Any, norm: Any) -> tuple[Tensor, Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return convolution.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


def _round_keeping_sums(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round so that an edge filter still sums to zero, and stays silent on a bright, flat area.

    Each filter's total rounding error goes to its smallest weight, which has the finest steps.
    """
    exact = weight.flatten(2)
    rounded = exact.to(dtype).float()
    error = (exact - rounded).sum(dim=2, keepdim=True)
    return rounded.scatter_add(2, exact.abs().argmin(dim=2, keepdim=True), error).view_as(weight)


def _max_pool(maps: Tensor) -> Tensor:
    """3x3 with stride 2 and padding 1. Faster than max_pool2d, which also tracks indices."""
    # Floats that are not negative sort as their bits do, and integers need no conversion.
    bits = maps.view(torch.int16 if maps.element_size() == 2 else torch.int32)
    return _pool_rows(_pool_rows(bits).transpose(2, 3)).transpose(2, 3).view(maps.dtype)


def _pool_rows(maps: Tensor) -> Tensor:
    even, odd = maps[:, :, 0::2], maps[:, :, 1::2]
    pooled = even.clone()
    pooled[:, :, : odd.shape[2]].clamp_(min=odd)
    pooled[:, :, 1:].clamp_(min=odd[:, :, : even.shape[2] - 1])
    return pooled
