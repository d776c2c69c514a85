"""Which pictures travel to the card as they are, and which the CPU reduces first."""

import threading
import weakref

import numpy as np

from featmem.imaging.picture import Picture

MAX_RAW_BYTES = 32 * 2**20
"""Of one picture's pixels. A mammogram fits."""
MAX_HELD_BYTES = 2**30
"""Of all the large raw pictures that wait in RAM, whoever holds them."""

_SAMPLE_TYPES = tuple(map(np.dtype, (np.uint8, np.uint16, np.float32)))


def bytes_of(picture: Picture) -> int:
    return picture.pixels.nbytes + (0 if picture.table is None else picture.table.nbytes)


def is_eight_bit(picture: Picture) -> bool:
    """Whether `Picture.resized` works in whole levels, and so rounds after each pass."""
    if picture.pixels.dtype != np.uint8:
        return False
    if picture.table is None:
        return True
    levels = picture.table * 255
    return bool(np.abs(np.rint(levels) - levels).max() <= 1e-3)


def fit_for_card(picture: Picture, size: int) -> Picture:
    """The picture itself, unless the kernel cannot take it."""
    rows, columns = picture.pixels.shape[:2]
    # The kernel narrows first. Some versions of Pillow shorten a tall picture first, and in
    # 8 bits the order shows.
    is_tall = rows - size > max(0, 2 * (columns - size))
    if (
        picture.pixels.dtype not in _SAMPLE_TYPES
        or (picture.pixels.nbytes > MAX_RAW_BYTES and (rows, columns) != (size, size))
        or (is_tall and is_eight_bit(picture))
    ):
        return picture.reduced(size)
    return picture


class Admission:
    """Bounds the RAM of waiting pictures, however many the caller lets wait. Any thread may call.

    Past the bound the card is the slower side, so the decoding threads have time to resize.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held = 0
        # Re-entrant, since the garbage collector can free a picture inside `_reserve`.
        self._lock = threading.RLock()

    def __call__(self, picture: Picture) -> Picture:
        if (fit := fit_for_card(picture, self._size)) is not picture:
            return fit
        count = bytes_of(picture)
        is_small = count <= 4 * self._size**2
        if not is_small and not self._reserve(count):
            return picture.reduced(self._size)
        # A view would keep its whole file in RAM.
        pixels = np.require(picture.pixels, requirements=["C", "O"])
        held = Picture(pixels, picture.table, picture.aspect, picture.rule)
        if not is_small:
            weakref.finalize(held, self._release, count)
        return held

    def _reserve(self, count: int) -> bool:
        with self._lock:
            if self._held + count > MAX_HELD_BYTES:
                return False
            self._held += count
            return True

    def _release(self, count: int) -> None:
        with self._lock:
            self._held -= count
