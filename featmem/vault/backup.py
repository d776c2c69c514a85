"""Copying one commit to a backup folder, and making a backup's commit live again."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from featmem.errors import DamagedError, FeatmemError, InputError, WrongKeyError, explained
from featmem.vault import disk, sweep
from featmem.vault.compatibility import NewerFormatError
from featmem.vault.damage import DamagedFileError
from featmem.vault.head import UNFINISHED, Head, NoMemoryError
from featmem.vault.holders import memory_id
from featmem.vault.keyring import Keyring
from featmem.vault.locks import Locks
from featmem.vault.objects import Objects
from featmem.vault.sealing import HASH_GLOB, Json
from featmem.vault.snapshot import Commit, Snapshot
from featmem.vault.transaction import Transaction
from featmem.vault.vault import Vault
from featmem.vault.witness import Sighting


def check_backup_folders(vault: Vault, folder: Path, given_keyrings: Path | None) -> Path:
    """Refuse folders that a backup must not go to, and return the one for its keyring."""
    keyrings = given_keyrings or folder / "keys"
    for place in (folder, keyrings):
        if place.resolve().is_relative_to(vault.folder.resolve()):
            raise InputError(f"{place} is inside the memory. Name a folder on another disk.")
    with explained(f"write the backup to {folder}"):
        _check_destination(folder, vault.memory_id, backup=True)
        _check_keyrings(keyrings, vault.memory_id, apart=_is_apart(folder, keyrings))
        # One forgotten option would put the keyring, for good, on storage that cannot forget.
        if not given_keyrings and (folder / "HEAD").exists() and not any(keyrings.glob("*")):
            raise InputError(
                f"The backup {folder} is kept apart from its keyring. Give the keyring's folder "
                f"with --keyring; `--keyring {keyrings}` keeps the two together from now on."
            )
    return keyrings


def write_backup(vault: Vault, snapshot: Snapshot, folder: Path, keyrings: Path) -> int:
    """Bring checked folders to this snapshot, and return how many objects had to be copied."""
    with explained(f"write the backup to {folder}"):
        disk.make_folder(folder)
        with Locks(folder).writing():
            copied = _copy_objects(snapshot, folder)
            snapshot.keyring.save(keyrings)
            base = snapshot.base
            head = base.head.as_backup(vault.keys)
            head.save(folder)
            # What was erased since the last backup leaves this one too.
            if _is_apart(folder, keyrings):
                unfinished = keyrings.glob(f"{HASH_GLOB}.*{disk.TEMPORARY_SUFFIX}")
                sweep.remove_keyrings([*_keyring_owners(keyrings), *unfinished], head.keyring_name)
                sweep.remove_keyrings(list(_keyring_owners(folder / "keys")), None)
            sweep.sweep(Snapshot(folder, Commit(head, base.keyring, base.root, base.root_key)))
    return copied


def newest_sighting(live: Vault) -> Sighting | None:
    """The witness, after a last look at the memory that is about to be replaced."""
    if (live.folder / "HEAD").exists():
        try:
            with live.snapshot() as snapshot:
                snapshot.root.check_writable()
        except NewerFormatError:
            raise
        except FeatmemError:
            pass  # A restore is the remedy for a memory that does not open.
    with explained(f"read the witness in {live.identity.home}"):
        return live.witness.read()


@contextmanager
def restoring(
    live: Vault, backup: Snapshot, seen: Sighting | None, receipts_lists: list[list[Json]]
) -> Iterator[Transaction]:
    """A transaction on the backup's commit. Until it commits, the live memory is as it was."""
    known_lists = [backup.keyring.lists, *receipts_lists, seen.holder_lists if seen else []]
    lists = max(known_lists, key=len)
    if any(known != lists[: len(known)] for known in known_lists):
        raise DamagedError(
            "The backup's holders contradict the witness or a receipt, so one of them is forged. "
            "Use another backup."
        )
    if live.keys.public not in lists[-1]["holders"]:
        raise WrongKeyError("You were removed as a holder after this backup. Ask a holder.")
    with explained(f"restore into {live.folder}"):
        _copy_objects(backup, live.folder)
    with live.transaction_on(backup.base) as transaction:
        transaction.holder_lists = list(lists)  # A removed holder stays removed.
        # By the clock, so that it also passes restores that this machine has not seen.
        highest = max(backup.root.generation, seen.generation if seen else 0)
        transaction.generation = max(highest + 1, int(time.time()))
        transaction.replace_root_key()
        yield transaction


def prepare_to_restore(live: Vault) -> None:
    with explained(f"restore into {live.folder}"):
        _check_destination(live.folder, live.memory_id, backup=False)
        disk.make_folder(live.folder)


def _copy_objects(snapshot: Snapshot, folder: Path) -> int:
    if not (folder / "HEAD").exists():
        disk.write(folder / UNFINISHED)
    sweep.mark_due(folder)
    disk.make_folder(folder / "objects")
    objects, refs = Objects(folder), snapshot.refs()
    try:
        copied = sum(objects.copy_from(snapshot.objects, ref) for ref in refs)
    except DamagedFileError as error:
        snapshot.check_is_damage(error)
        raise
    objects.sync(ref.hash for ref in refs)
    return copied


def _check_destination(folder: Path, memory: str, *, backup: bool) -> None:
    """Both directions delete what they replace, so neither may touch anything else."""
    if not folder.exists() or all(path.name == "locks" for path in folder.iterdir()):
        return
    try:
        head = Head.load(folder)
        ours = head.memory_id == memory and head.is_backup == backup
    except (DamagedFileError, NoMemoryError):
        interrupted = (folder / UNFINISHED).exists()
        owners = set(_keyring_owners(folder / "keys").values())
        ours = owners <= {memory} and (interrupted or (not backup and bool(owners)))
    if not ours:
        wanted = "a backup of this memory" if backup else "the memory that this backup is of"
        raise InputError(f"{folder} is neither empty nor {wanted}. Name a new folder.")


def _is_apart(folder: Path, keyrings: Path) -> bool:
    return keyrings.resolve() != (folder / "keys").resolve()


def _check_keyrings(keyrings: Path, memory: str, *, apart: bool) -> None:
    if set(_keyring_owners(keyrings).values()) - {memory}:
        raise InputError(f"{keyrings} holds another memory's keyring. Name a new folder.")
    if apart and keyrings.name == "keys" and (keyrings.parent / "HEAD").exists():
        raise InputError(f"{keyrings} belongs to another copy of the memory. Name a new folder.")


def _keyring_owners(keyrings: Path) -> dict[Path, str]:
    """The sound keyrings in a folder, which may hold the user's own files too."""
    owners = {}
    for path in keyrings.glob(HASH_GLOB):
        with suppress(DamagedFileError):
            owners[path] = memory_id(Keyring.load(keyrings, path.name).lists)
    return owners
