"""TIFF and BigTIFF files. Each full-size page is a frame."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from featmem.imaging.failures import CUT_SHORT, DAMAGED, Failed
from featmem.imaging.header import Header
from featmem.imaging.limits import check_file_size, check_frame_size
from featmem.imaging.picture import Picture
from featmem.imaging.raster import as_viewed, aspect_of


class _Tag(IntEnum):
    SUBFILE_TYPE = 254
    COLUMNS = 256
    ROWS = 257
    BITS = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    STRIP_OFFSETS = 273
    ORIENTATION = 274
    SAMPLES = 277
    STRIP_BYTES = 279
    X_RESOLUTION = 282
    Y_RESOLUTION = 283
    PLANAR = 284
    COLOUR_MAP = 320
    TILE_COLUMNS = 322
    TILE_ROWS = 323
    TILE_OFFSETS = 324
    TILE_BYTES = 325
    EXTRA_SAMPLES = 338
    JPEG_TABLES = 347
    DEPTH = 32997


_TAGS = frozenset(_Tag)
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_CHANNELS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_OLD_JPEG, _JPEG = 6, 7
# None, CCITT, LZW, JPEG, Deflate, PackBits, LERC, LZMA, Zstandard and WebP.
_COMPRESSIONS = {*range(1, 9), 32771, 32773, 32946, 34887, 34925, 50000, 50001}
_JPEG_END = b"\xff\xd9"
_THUMBNAIL_OR_MASK = 0b101
_STRAIGHT_ALPHA = 2  # Premultiplied alpha, 1, is already laid on black.
# Field type -> (numpy type, numbers in one value).
_TYPES = {
    1: ("u1", 1),
    3: ("u2", 1),
    4: ("u4", 1),
    5: ("u4", 2),
    7: ("u1", 1),
    9: ("i4", 1),
    16: ("u8", 1),
}

_Page = dict[int, NDArray[Any]]


class TiffFile:
    def __init__(self, data: bytes) -> None:
        self._data = data
        pages = list(enumerate(_pages(data)))
        self._frames = [
            (index, page)
            for index, page in pages
            if not _value(page, _Tag.SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK
        ]
        if not self._frames:
            raise Failed("the TIFF file has no full-size page; export it as a plain TIFF or PNG")
        for _, page in self._frames:
            _check(page, data)
        self.header = Header(is_dicom=False, frames=len(self._frames), encoding="TIFF")

    def picture(self, frame: int, window: tuple[float, float] | None) -> Picture:
        index, page = self._frames[frame]
        rendered = _needs_rendering(page)
        samples, alpha = (self._rendered if rendered else self._stored)(index, page)
        return as_viewed(
            samples,
            alpha,
            inverted=not rendered and _photometric(page) == _WHITE_IS_ZERO,
            orientation=_value(page, _Tag.ORIENTATION, 1),
            aspect=aspect_of(_ratio(page, _Tag.X_RESOLUTION), _ratio(page, _Tag.Y_RESOLUTION)),
        )

    def _rendered(self, index: int, page: _Page) -> tuple[NDArray[Any], None]:
        """libtiff converts, inverts and lays on black. It mirrors but never turns: undo that."""
        rgba = imagecodecs.tiff_decode(self._data, index=index, asrgb=True)
        orientation = _value(page, _Tag.ORIENTATION, 1)
        row_step = -1 if orientation in (3, 4, 7, 8) else 1
        column_step = -1 if orientation in (2, 3, 6, 7) else 1
        channels = 1 if _photometric(page) in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) else 3
        return rgba[::row_step, ::column_step, :channels], None

    def _stored(self, index: int, page: _Page) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """(rows, columns, 1 or 3) samples at full depth, and their alpha."""
        samples: NDArray[Any] = imagecodecs.tiff_decode(self._data, index=index)
        shape = (_value(page, _Tag.ROWS, 0), _value(page, _Tag.COLUMNS, 0))
        if samples.ndim == 3 and _value(page, _Tag.PLANAR, 1) == 2:
            samples = np.moveaxis(samples, 0, 2)
        if samples.shape[:2] != shape:
            raise Failed(DAMAGED)
        samples = samples.reshape(*shape, -1)
        channels = _CHANNELS[_photometric(page)]
        extra = page.get(_Tag.EXTRA_SAMPLES, np.empty(0)).tolist()[: samples.shape[2] - channels]
        alpha = None
        if _STRAIGHT_ALPHA in extra:
            alpha = samples[..., channels + extra.index(_STRAIGHT_ALPHA)]
        samples, bits = samples[..., :channels], _value(page, _Tag.BITS, 1)
        if _photometric(page) == _PALETTE:
            colours = page[_Tag.COLOUR_MAP].reshape(3, -1).T
            colours = colours >> 8 if colours.max() > 255 else colours
            samples = colours.astype(np.uint8)[samples[..., 0]]
        elif bits < 8:
            samples = np.rint(samples * np.float32(255 / (2**bits - 1))).astype(np.uint8)
        return samples, alpha


def _photometric(page: _Page) -> int:
    usual = _RGB if _value(page, _Tag.SAMPLES, 1) >= 3 else _BLACK_IS_ZERO
    return _value(page, _Tag.PHOTOMETRIC, usual)


def _needs_rendering(page: _Page) -> bool:
    """imagecodecs gives these pages only through libtiff's 8-bit RGBA interface."""
    is_jpeg = _value(page, _Tag.COMPRESSION, 1) in (_OLD_JPEG, _JPEG)
    return is_jpeg or _photometric(page) in (_CMYK, _YCBCR)


def _pages(data: bytes) -> Iterator[_Page]:
    """The fields that matter here. Libraries take a cut chain of pages for a shorter file."""
    order = "<" if data.startswith(b"II") else ">"
    big = b"+" in data[2:4]
    word = struct.Struct(order + ("Q" if big else "L"))
    counter = struct.Struct(order + ("Q" if big else "H"))
    entry = struct.Struct(order + ("HHQQ" if big else "HHLL"))

    def within(offset: int, length: int) -> int:
        if offset + length > len(data):
            raise Failed(CUT_SHORT)
        return offset

    link, parsed = word.size, 0
    while offset := word.unpack_from(data, within(link, word.size))[0]:
        (count,) = counter.unpack_from(data, within(offset, counter.size))
        first = within(offset + counter.size, count * entry.size)
        link = first + count * entry.size
        parsed += link - offset
        if parsed > len(data):  # The pages overlap or form a loop.
            raise Failed(DAMAGED)
        page: _Page = {}
        for position in range(first, link, entry.size):
            tag, kind, values, pointer = entry.unpack_from(data, position)
            if tag in _TAGS and kind in _TYPES and values:
                name, numbers = _TYPES[kind]
                dtype = np.dtype(order + name)
                length = values * numbers * dtype.itemsize
                start = pointer if length > word.size else position + entry.size - word.size
                field = np.frombuffer(data, dtype, values * numbers, within(start, length))
                page.setdefault(tag, field)
        yield page


def _check(page: _Page, data: bytes) -> None:
    rows, columns = _value(page, _Tag.ROWS, 0), _value(page, _Tag.COLUMNS, 0)
    check_frame_size(rows, columns)
    check_frame_size(_value(page, _Tag.TILE_ROWS, 1), _value(page, _Tag.TILE_COLUMNS, 1))
    samples = _value(page, _Tag.SAMPLES, 1)
    check_file_size(rows * columns * samples * max(8, _value(page, _Tag.BITS, 1)) // 8)
    channels = _CHANNELS.get(_photometric(page))
    # One more sample is alpha or padding. Several are channels, which would be lost unnoticed.
    if not channels or samples - channels not in (0, 1) or _value(page, _Tag.DEPTH, 1) > 1:
        raise Failed("the TIFF file is not grey, RGB, palette or CMYK; export it as one of these")
    if _value(page, _Tag.COMPRESSION, 1) not in _COMPRESSIONS:
        raise Failed("its TIFF compression, such as JPEG 2000, is not read; export it with LZW")
    if _needs_rendering(page) and _value(page, _Tag.BITS, 1) > 8:
        raise Failed("CMYK, YCbCr and JPEG in TIFF are read in 8 bits only; export it as plain RGB")
    offsets = page.get(_Tag.TILE_OFFSETS, page.get(_Tag.STRIP_OFFSETS))
    lengths = page.get(_Tag.TILE_BYTES, page.get(_Tag.STRIP_BYTES))
    if offsets is None or lengths is None:
        raise Failed(DAMAGED)
    if (offsets.astype(np.float64) + lengths).max() > len(data):
        raise Failed(CUT_SHORT)
    if _value(page, _Tag.COMPRESSION, 1) == _JPEG:  # libjpeg fills an unfinished strip silently.
        if _Tag.JPEG_TABLES in page and _JPEG_END not in page[_Tag.JPEG_TABLES].tobytes():
            raise Failed(CUT_SHORT)
        for start, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            if length and data.rfind(_JPEG_END, start, start + length) < 0:
                raise Failed(CUT_SHORT)


def _value(page: _Page, tag: _Tag, default: int) -> int:
    return int(page[tag][0]) if tag in page else default


def _ratio(page: _Page, tag: _Tag) -> float:
    field = page.get(tag, np.empty(0))
    return int(field[0]) / int(field[1]) if len(field) == 2 and field[1] else 0.0
