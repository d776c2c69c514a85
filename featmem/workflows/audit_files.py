"""The files that an audit writes."""

from collections.abc import Iterable
from pathlib import Path

from featmem.errors import UsageError
from featmem.memory.memory import Memory, PathLike, vault_of
from featmem.vault import disk
from featmem.workflows.tables import check_output


def output_path(memory: Memory, out: PathLike, inputs: Iterable[Path | None] = ()) -> Path:
    path = Path(out)
    with disk.explained(f"write {path}"):
        check_output(path, [*inputs, vault_of(memory).identity.path])
        if path.resolve().is_relative_to(memory.path.resolve()):
            raise UsageError(f"{path} is inside the memory. Name a file outside it.")
    return path


def save(path: Path, data: bytes) -> None:
    with disk.explained(f"write {path}"):
        path.write_bytes(data)
