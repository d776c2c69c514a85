"""Opening an HDF5 file or a Zarr folder that came from elsewhere, and reading it in blocks."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import LocalStore

from featmem.errors import FeatmemError, InputError, explained
from featmem.exchange.bundle import MAGIC
from featmem.memory.writing import all_finite

BLOCK_BYTES = 16 * 2**20
BLOCK_ROWS = 65_536
MAX_CHUNK_BYTES = 2**30
_MAX_BAND_BYTES = 256 * 2**20
_ARRAYS = ("features", "feats", "coords", "labels", "splits", "patients", "ids")


@dataclass(frozen=True, repr=False)
class PlainFile:
    """h5py and zarr agree on all that is used of an array: shape, dtype, chunks, attrs, slices."""

    path: Path
    attributes: dict[str, Any]
    arrays: dict[str, Any]

    def refusal(self, problem: str) -> InputError:
        return refusal(self.path, problem)

    def read(self, name: str, rows: slice) -> NDArray[Any]:
        with _reading(self.path):
            return np.asarray(self.arrays[name][rows])

    def attributes_of(self, name: str) -> dict[str, Any]:
        with _reading(self.path):
            return dict(self.arrays[name].attrs) if name in self.arrays else {}

    def check_features(self, name: str, row_shape: tuple[int, ...], found: tuple[int, ...]) -> None:
        array = self.arrays[name]
        if array.dtype.kind not in "fiu":
            raise self.refusal(f"its `{name}` are not real numbers. Save them as floats.")
        if found != row_shape:
            raise self.refusal(
                f"its features have the wrong width: {_sides(found)} values a record, where this "
                f"memory takes {_sides(row_shape)}. Import it into a memory of its own recipe."
            )
        with _reading(self.path):
            whole = _is_whole(array, self.path / name)
        if not whole:  # Both libraries would hand out the fill value as data.
            raise self.refusal(f"it is damaged: chunks of `{name}` are missing. Copy it again.")

    def blocks(self, name: str, other_row_bytes: int = 0) -> Iterator[slice]:
        """Runs of rows that fit in RAM, and that seldom make the library unpack a chunk twice."""
        array = self.arrays[name]
        row_bytes = array.dtype.itemsize * math.prod(array.shape[1:]) + other_row_bytes
        band = min(array.chunks[0] if array.chunks else 1, max(_MAX_BAND_BYTES // row_bytes, 1))
        step = band * max(min(BLOCK_BYTES // row_bytes, BLOCK_ROWS) // band, 1)
        return (slice(at, min(at + step, array.shape[0])) for at in range(0, array.shape[0], step))

    def as_features(self, values: NDArray[Any], first_row: int) -> NDArray[np.float16]:
        with np.errstate(over="ignore", invalid="ignore"):
            features = np.ascontiguousarray(values, np.float16)
        if all_finite(features):
            return features
        place = tuple(np.argwhere(~np.isfinite(features))[0])
        if np.isfinite(values[place]):
            problem = "a value beyond 65,504, the limit of float16. Rescale all the features."
        else:
            kind = "NaN" if np.isnan(values[place]) else "infinity"
            problem = f"{kind}. Extract them again, or remove the row."
        raise self.refusal(f"row {first_row + place[0]} of its features holds {problem}")


def refusal(path: Path, problem: str) -> InputError:
    return InputError(f"{path} is refused, and nothing was changed: {problem}")


def is_zarr(path: Path) -> bool:
    with explained(f"read {path}"):
        return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def is_plain_file(path: Path) -> bool:
    with explained(f"read {path}"):
        return is_zarr(path) or bool(h5py.is_hdf5(path))


def text_of(value: object) -> str:
    """HDF5 has two kinds of text, of which h5py gives one as bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


@contextmanager
def open_plain(path: Path) -> Iterator[PlainFile]:
    if is_zarr(path):
        with _reading(path):
            opened = _zarr(path)
        yield _bounded(opened)
        return
    # h5py would not tell a missing permission from damage.
    with explained(f"read {path}"), path.open("rb") as raw:
        if raw.read(len(MAGIC)) == MAGIC:
            raise refusal(path, "it is a peer's bundle. Give it to `featmem receive`.")
    with _reading(path):
        file = h5py.File(path, "r")
    with file:
        with _reading(path):
            opened = _hdf5(path, file)
        yield _bounded(opened)


def _hdf5(path: Path, file: Any) -> PlainFile:
    """Links and outside storage could make any file of this machine pass for features."""
    remedy = "Save the values in the file itself."
    for name in file:
        link = file.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise refusal(path, f"it holds an external link, which is never followed. {remedy}")
        if name in _ARRAYS and not isinstance(link, h5py.HardLink):
            raise refusal(path, f"its `{name}` is a link, which is never followed. {remedy}")
    arrays = {name: file[name] for name in file if name in _ARRAYS}
    for name, array in arrays.items():
        if not isinstance(array, h5py.Dataset):
            raise refusal(path, f"its `{name}` is not an array. Save it as one dataset.")
        if array.external or array.is_virtual:
            raise refusal(path, f"its `{name}` uses external storage, in other files. {remedy}")
    return PlainFile(path, dict(file.attrs), arrays)


def _zarr(path: Path) -> PlainFile:
    # Version 2, and numcodecs within version 3, let the file choose among codecs that run code.
    remedy = "Save it as Zarr version 3, with zarr's own codecs."
    if not (path / "zarr.json").is_file():
        raise refusal(path, f"it is in Zarr version 2. {remedy}")
    group = zarr.open_group(
        LocalStore(path, read_only=True), mode="r", zarr_format=3, use_consolidated=False
    )
    arrays = {}
    for name in (name for name in _ARRAYS if (path / name).exists()):
        metadata = json.loads((path / name / "zarr.json").read_bytes())
        if '"numcodecs.' in json.dumps(metadata):  # As zarr reads it, however it was spelled.
            raise refusal(path, f"its `{name}` uses a codec of numcodecs. {remedy}")
        arrays[name] = zarr.open_array(group.store, path=name, mode="r", zarr_format=3)
    return PlainFile(path, dict(group.attrs), arrays)


def _bounded(file: PlainFile) -> PlainFile:
    for name, array in file.arrays.items():
        with _reading(file.path):
            chunk_bytes = math.prod(array.chunks or ()) * array.dtype.itemsize
        if not array.shape:
            raise file.refusal(f"its `{name}` is not an array. Save one row for each record.")
        if chunk_bytes > MAX_CHUNK_BYTES:
            raise file.refusal(f"a chunk of its `{name}` is over 1 GiB. Save smaller chunks.")
    return file


def _is_whole(array: Any, folder: Path) -> bool:
    if isinstance(array, zarr.Array):
        # zarr's own count walks the stated grid, however few files there are.
        held = sum(path.is_file() and path.name != "zarr.json" for path in folder.rglob("*"))
        unit = array.shards or array.chunks
    elif array.chunks:
        held, unit = array.id.get_num_chunks(), array.chunks
    else:
        return bool(array.id.get_storage_size() >= array.nbytes)
    return held >= math.prod(-(-side // step) for side, step in zip(array.shape, unit, strict=True))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FeatmemError, MemoryError):
        raise
    except Exception:  # Both libraries meet damage with errors of any type.
        raise refusal(
            path,
            "it is damaged, cut short, still being written, or no HDF5 file or Zarr group that "
            "h5py and zarr can read without plugins. Copy it again.",
        ) from None


def _sides(shape: tuple[int, ...]) -> str:
    return " x ".join(f"{side:,}" for side in shape) or "1"
