"""The records as zarr sees them: a read-only store over one snapshot."""

import math
from collections.abc import AsyncIterator, Iterable

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from featmem.memory.records import Records
from featmem.vault.sealing import canonical


def open_group(records: Records) -> zarr.Group:
    """The raw table. Its `state` and `slot` columns say which rows of `features` are data."""
    return zarr.open_group(RecordStore(records), mode="r", zarr_format=3)


class RecordStore(Store):
    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, records: Records) -> None:
        super().__init__(read_only=True)
        self._records = records

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = self._value(key)
        return None if data is None else prototype.buffer.from_bytes(data[_span(byte_range)])

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self._keys()

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self._keys():
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = f"{prefix.rstrip('/')}/".lstrip("/")
        inside = (key.removeprefix(folder) for key in self._keys() if key.startswith(folder))
        for name in dict.fromkeys(key.partition("/")[0] for key in inside):
            yield name

    def _keys(self) -> Iterable[str]:
        yield "zarr.json"
        for name, array in self._records.arrays.items():
            yield f"{name}/zarr.json"
            yield from (array.chunk_key(i).partition("/")[2] for i in range(array.chunk_count))

    def _value(self, key: str) -> bytes | None:
        name, *rest = key.split("/")
        if key == "zarr.json":
            return canonical(self._records.group_metadata())
        if (array := self._records.arrays.get(name)) is None:
            return None
        if rest == ["zarr.json"]:
            return canonical(array.metadata)
        if len(rest) < 2 or rest[0] != "c":
            return None
        # A missing chunk raises here. Given None, zarr would hand out zeros as data.
        chunk = array.chunk(int(rest[1]))
        size = array.chunk_rows * math.prod(array.row_shape) * array.dtype.itemsize
        return chunk.tobytes().ljust(size, b"\0")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _span(request: ByteRequest | None) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    if isinstance(request, OffsetByteRequest):
        return slice(request.offset, None)
    return slice(-request.suffix, None)
