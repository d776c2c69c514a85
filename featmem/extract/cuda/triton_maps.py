"""The Triton kernels that read a backbone's maps: the tap's statistics, and activations."""

# Triton's language has no types, and it reads a kernel's annotations as instructions.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

POSITIONS_PER_STEP = 32
CHANNELS_PER_PROGRAM = 64
VALUES_PER_PROGRAM = 1024
LAUNCH = {"enable_fp_fusion": True}
"""Said at each launch, since Triton is changing its default."""


def statistics(values: Tensor) -> Tensor:
    """Each channel's mean, then its deviation, in float16, for (pictures, positions, channels)."""
    pictures, positions, channels = values.shape
    result = values.new_empty((pictures, 2 * channels), dtype=torch.float16)
    grid = (triton.cdiv(channels, CHANNELS_PER_PROGRAM), pictures)
    shape = (positions, channels, *values.stride())
    statistics_kernel[grid](
        values, result, *shape, POSITIONS_PER_STEP, CHANNELS_PER_PROGRAM, **LAUNCH
    )
    return result


def activate(maps: Tensor, bias: Tensor, shortcut: Tensor | None) -> None:
    """relu(maps + bias + shortcut), written over `maps`. All are contiguous, channels last."""
    grid = (triton.cdiv(maps.numel(), VALUES_PER_PROGRAM),)
    activate_kernel[grid](
        maps, bias, shortcut, maps.numel(), len(bias), VALUES_PER_PROGRAM, **LAUNCH
    )


def activate_and_pool(maps: Tensor, bias: Tensor) -> Tensor:
    """`activate`, then a 3x3 maximum with stride 2, of square maps."""
    pictures, side, _, channels = maps.shape
    half = (side + 1) // 2
    pooled = maps.new_empty((pictures, half, half, channels))
    grid = (triton.cdiv(half * half * channels, VALUES_PER_PROGRAM), pictures)
    pool_kernel[grid](maps, bias, pooled, side, half, channels, VALUES_PER_PROGRAM, **LAUNCH)
    return pooled


@triton.jit(do_not_specialize=["positions"])
def statistics_kernel(
    values,
    result,
    positions,
    channels,
    picture_stride,
    position_stride,
    channel_stride,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Some channels of one picture, read once and summed in float32.

    Each lane keeps Welford's running mean and squared distance. Plain sums of squares would
    lose the deviation of a nearly flat map.
    """
    picture = tl.program_id(1).to(tl.int64)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    wanted = channel < channels
    first = values + picture * picture_stride + channel[None, :] * channel_stride
    lane = tl.arange(0, POSITIONS)[:, None]

    means = tl.full([POSITIONS, CHANNELS], 0.0, tl.float32)
    squares = tl.full([POSITIONS, CHANNELS], 0.0, tl.float32)
    for step in range((positions + POSITIONS - 1) // POSITIONS):
        position = step * POSITIONS + lane
        present = (position < positions) & wanted[None, :]
        value = tl.load(first + position * position_stride, present, 0.0).to(tl.float32)
        distance = tl.where(present, value - means, 0.0)
        means += distance * (1.0 / (step + 1))
        squares += distance * (value - means)

    counts = ((positions + POSITIONS - 1 - lane) // POSITIONS).to(tl.float32)
    mean = tl.sum(counts * means, 0) / positions
    apart = means - mean[None, :]
    deviation = tl.sqrt(tl.sum(squares + counts * apart * apart, 0) / positions)
    place = result + picture * 2 * channels + channel
    tl.store(place, mean.to(tl.float16), wanted)
    tl.store(place + channels, deviation.to(tl.float16), wanted)


@triton.jit
def activate_kernel(maps, bias, shortcut, count, CHANNELS: tl.constexpr, VALUES: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    wanted = index < count
    value = tl.load(maps + index, wanted, 0.0).to(tl.float32) + tl.load(bias + index % CHANNELS)
    if shortcut is not None:
        value += tl.load(shortcut + index, wanted, 0.0).to(tl.float32)
    # tl.maximum would turn the NaN of an earlier overflow into a plausible zero.
    tl.store(maps + index, tl.where(value < 0, 0.0, value), wanted)


@triton.jit
def pool_kernel(
    maps,
    bias,
    pooled,
    SIDE: tl.constexpr,
    HALF: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUES: tl.constexpr,
):
    picture = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    channel = index % CHANNELS
    top = index // (CHANNELS * HALF) * 2 - 1
    left = index // CHANNELS % HALF * 2 - 1
    first = maps + picture * (SIDE * SIDE * CHANNELS) + channel
    highest = tl.full([VALUES], float("-inf"), tl.float32)
    for tap in tl.static_range(9):
        # Repeating the edge changes no maximum, and keeps every lane inside the map.
        row = tl.minimum(tl.maximum(top + tap // 3, 0), SIDE - 1)
        column = tl.minimum(tl.maximum(left + tap % 3, 0), SIDE - 1)
        value = tl.load(first + (row * SIDE + column) * CHANNELS)
        highest = tl.maximum(highest, value.to(tl.float32))
    place = pooled + picture * (HALF * HALF * CHANNELS) + index
    activated = tl.maximum(highest + tl.load(bias + channel), 0.0)
    tl.store(place, activated, index < HALF * HALF * CHANNELS)
