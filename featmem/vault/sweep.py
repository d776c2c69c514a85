"""Deleting what no commit needs any more."""

from pathlib import Path

from featmem.vault import disk
from featmem.vault.head import UNFINISHED
from featmem.vault.sealing import HASH_GLOB
from featmem.vault.snapshot import Snapshot

_MARK = "UNSWEPT"


def is_due(folder: Path) -> bool:
    return (folder / _MARK).exists()


def mark_due(folder: Path) -> None:
    """Comes before a transaction's first object, so that a crash leaves a sign for the next."""
    disk.write(folder / _MARK)
    disk.sync_folder(folder)


def mark_done(folder: Path) -> None:
    (folder / _MARK).unlink(missing_ok=True)


def sweep_keys(current: Snapshot) -> None:
    """Delete every root and keyring but those of `current`, the commit that HEAD names."""
    folder = current.folder
    disk.sync_folder(folder)  # Or a power cut could bring back a HEAD that needs them.
    remove_keyrings(list((folder / "keys").glob(f"{HASH_GLOB}*")), current.base.head.keyring_name)
    for leftover in folder.glob(f"HEAD.*{disk.TEMPORARY_SUFFIX}"):
        leftover.unlink()


def sweep(current: Snapshot) -> None:
    """Delete every file that `current` does not reach."""
    folder = current.folder
    sweep_keys(current)
    if (folder / UNFINISHED).exists():
        (folder / UNFINISHED).unlink()
        disk.sync_folder(folder)  # Or it could outlast the mark that asks for this sweep.
    needed = {ref.hash for ref in current.refs()}
    current.objects.remove([name for name in current.objects.names() if name not in needed])
    mark_done(folder)


def remove_keyrings(paths: list[Path], keep: str | None) -> None:
    others = [path for path in paths if path.name != keep]
    for path in others:
        path.unlink()
    if others:
        disk.sync_folder(others[0].parent)
