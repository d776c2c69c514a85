"""`backup` and `restore`: a consistent copy, and its deliberate return."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featmem.errors import DamagedError, InputError
from featmem.memory import erasure
from featmem.memory.contents import COUNTERS_KEY, ERASURES_KEY, Changes, Contents
from featmem.memory.memory import Memory, PathLike, note_read, vault_of, viewing
from featmem.vault.backup import newest_sighting, prepare_to_restore, restoring, write_backup
from featmem.vault.disk import explained
from featmem.vault.identity import Identity, Passphrase, find_home
from featmem.vault.log import Event
from featmem.vault.sealing import Json
from featmem.vault.vault import Vault
from featmem.vault.witness import Sighting
from featmem.workflows import lessons
from featmem.workflows.progress import Progress, silent

_UNSEEN_NUMBERS = {"record": 10**9, "model": 1000, "episode": 1000}
"""How far each series jumps when no witness can say which numbers the lost commits used."""


@dataclass(frozen=True)
class BackupResult:
    commit: int
    objects: int
    copied: int


@dataclass(frozen=True)
class RestoreResult:
    memory_id: str
    commit: int
    """The backup's commit, from which the memory goes on."""
    lost_commits: int | None
    """How many later commits this machine had seen; None without a witness."""
    erasures: int
    """Later erasures that were applied again."""
    erased: int
    records: int
    model: int | None


def backup(memory: Memory, folder: PathLike, *, keyring: PathLike | None = None) -> BackupResult:
    """Copy the newest commit to `folder`, or bring an earlier backup there up to it.

    Writers may run meanwhile. With `keyring`, the keyring goes to that folder instead.
    """
    with viewing(memory) as contents:
        snapshot = contents.snapshot
        note_read(memory, contents, "backup", np.flatnonzero(contents.records.stored))
        keyrings = None if keyring is None else Path(keyring)
        copied = write_backup(vault_of(memory), snapshot, Path(folder), keyrings)
        return BackupResult(snapshot.root.sequence, len(snapshot.refs()), copied)


def restore(
    folder: PathLike,
    path: PathLike = "featmem-memory",
    *,
    keyring: PathLike | None = None,
    receipts: Iterable[PathLike] = (),
    without_erasures: bool = False,
    relearn: bool = True,
    passphrase: Passphrase = None,
    home: PathLike | None = None,
    device: str | None = None,
    progress: Progress = silent,
) -> RestoreResult:
    """Make the backup in `folder` the live memory at `path`, and apply later erasures again.

    They are known from this machine's witness and from `receipts`. With neither, or with one
    missing, it takes `without_erasures` to go on: erased patients may then come back.
    """
    source = Vault.open(Path(folder).absolute(), Identity(find_home(home)), passphrase)
    if keyring is not None:
        source.keyring_folder = Path(keyring)
    live = Vault(Path(path).expanduser().absolute(), source.identity, source.keys, source.memory_id)
    given = [_read_receipt(Path(receipt), source.memory_id) for receipt in receipts]
    with source.snapshot() as snapshot:
        if not snapshot.base.head.is_backup:
            raise InputError(f"{folder} is not a backup. Name a folder that `backup` wrote.")
        seen = newest_sighting(live)
        if seen and seen.is_before(snapshot):
            seen = None  # It knows even less than the backup.
        later = _later_erasures(Contents(snapshot), seen, given, without_erasures)
        prepare_to_restore(live)
        with live.locks.writing():
            if seen and newest_sighting(live) != seen:
                raise InputError("The memory changed while the restore started. Run it again.")
            lists = [known["holder_lists"] for known in [*given, *([vars(seen)] if seen else [])]]
            generation = max(snapshot.root.generation, seen.generation if seen else 0) + 1
            with restoring(live, snapshot, lists, generation) as transaction:
                erased = _commit_restored(Changes(transaction), seen, later)
    with Memory(live) as memory:
        if relearn:
            lessons.relearn(memory, device, progress)
        with viewing(memory) as contents:
            return RestoreResult(
                memory_id=memory.id,
                commit=snapshot.root.sequence,
                lost_commits=max(seen.sequence - snapshot.root.sequence, 0) if seen else None,
                erasures=len(later),
                erased=erased,
                records=int(contents.records.stored.sum()),
                model=max(contents.models.numbers(), default=None),
            )


def _read_receipt(path: Path, memory_id: str) -> Json:
    with explained(f"read the receipt {path}"):
        data = path.read_bytes()
    try:
        fields = json.loads(data)
        receipt: Json = fields.get("receipt", fields)  # The whole output of `erase --json` will do.
        if erasure.is_receipt_of(memory_id, receipt):
            return receipt
    except (AttributeError, ValueError):
        raise InputError(f"{path} is not a receipt. Give a file that `erase` wrote.") from None
    raise DamagedError(f"The receipt {path} was altered, or is another memory's. Use the original.")


def _later_erasures(
    contents: Contents, seen: Sighting | None, receipts: list[Json], consent: bool
) -> list[Json]:
    known = [receipt["erasure"] for receipt in receipts]
    known += seen.mirrored[ERASURES_KEY]["receipts"] if seen else []
    applied = {signed["signature"] for signed in contents.erasures.receipts}
    later = {signed["signature"]: signed for signed in known if signed["signature"] not in applied}
    numbers = {signed["counters"]["erasure"] for signed in known}
    missing = set(range(contents.counters.erasure + 1, max(numbers, default=0))) - numbers
    if not consent and (missing or not (seen or receipts)):
        gap = (
            f"The receipt of erasure {min(missing)} is missing"
            if missing
            else "This machine has no witness of what was erased after the backup"
        )
        raise InputError(
            f"{gap}, so erased patients could come back. Give every later erasure's --receipt; "
            "if there was none, or you accept the risk, add --without-erasures."
        )
    return sorted(later.values(), key=lambda signed: signed["counters"]["erasure"])


def _commit_restored(changes: Changes, seen: Sighting | None, later: list[Json]) -> int:
    witnessed = seen.mirrored[ERASURES_KEY] if seen else {"receipts": []}
    if seen:
        changes.erasures.blocked = witnessed["blocked"]  # It knows who has consented again, too.
    erased = sum(
        erasure.erase_again(changes, signed, block=signed not in witnessed["receipts"])
        for signed in later
    )
    known = [vars(changes.counters), *(signed["counters"] for signed in later)]
    known += [seen.mirrored[COUNTERS_KEY]] if seen else []
    for series in vars(changes.counters):
        jump = 0 if seen else _UNSEEN_NUMBERS.get(series, 0)
        setattr(changes.counters, series, max(counters[series] for counters in known) + jump)
    counts = {"erasures": len(later), "erased": erased, "witnessed": seen.sequence if seen else 0}
    changes.commit(Event("restore", counts))
    return erased
