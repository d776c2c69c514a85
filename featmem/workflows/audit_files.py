"""The files that an audit writes."""

from collections.abc import Iterable
from pathlib import Path

from featmem.errors import UsageError
from featmem.memory.memory import Memory, PathLike, vault_of
from featmem.vault import disk
from featmem.workflows.tables import check_output

_HEAD_BYTES = 4096


def output_path(memory: Memory, out: PathLike, inputs: Iterable[Path | None] = ()) -> Path:
    path = Path(out).expanduser()
    with disk.explained(f"write {path}"):
        check_output(path, [*inputs, vault_of(memory).identity.path])
        if path.is_file() and _is_binary(path):
            raise UsageError(f"{path} exists and may be an image. Name another file to write to.")
    return path


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" in file.read(_HEAD_BYTES)


def save(path: Path, data: bytes) -> None:
    with disk.explained(f"write {path}"):
        path.write_bytes(data)
