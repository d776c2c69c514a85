"""Pillow's antialiased bilinear filter, as the integers in which Pillow applies it to 8 bits."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from featmem.imaging.filters import triangle_filter

WEIGHT_BITS = 22
"""The weights of one output sum to 2**WEIGHT_BITS, give or take their rounding."""


@lru_cache(maxsize=256)
def bilinear_filter(side: int, size: int) -> NDArray[np.int32]:
    """(1 + taps, size): each output's first input, then the weights of the inputs from there on."""
    start, weights = triangle_filter(side, size)
    return np.vstack([start, weights * 2**WEIGHT_BITS + 0.5]).astype(np.int32)
