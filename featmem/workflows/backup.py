"""`backup` and `restore`: a consistent copy, and its deliberate return."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featmem.errors import DamagedError, InputError
from featmem.memory import erasure, id_sets, sharing
from featmem.memory.contents import Changes, Contents
from featmem.memory.memory import Memory, PathLike, note_read, vault_of, viewing
from featmem.vault.backup import (
    check_backup_folders,
    newest_sighting,
    prepare_to_restore,
    restoring,
    write_backup,
)
from featmem.vault.compatibility import NewerFormatError, check_format
from featmem.vault.damage import DamagedFileError
from featmem.vault.disk import explained
from featmem.vault.head import NoMemoryError
from featmem.vault.identity import Identity, Passphrase, find_home
from featmem.vault.log import Event
from featmem.vault.sealing import Json
from featmem.vault.vault import Vault
from featmem.vault.witness import COUNTERS_KEY, ERASURES_KEY, PEERS_KEY, Sighting
from featmem.workflows import lessons
from featmem.workflows.progress import Progress, silent

_RECORD_JUMP = {"record": 10**9}
"""Erasures name records by id, and another machine may have used ids that this one never saw."""
_OTHER_JUMPS = {"model": 1000, "episode": 1000}
"""For when the witness cannot say which numbers the lost commits used."""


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
    warnings: list[str]


@dataclass(frozen=True, repr=False)
class _Since:
    """What is known of the time after a backup."""

    seen: Sighting | None
    commits: int | None
    """None if there is no witness, or it is older than the backup."""
    erasures: list[Json]


def backup(memory: Memory, folder: PathLike, *, keyring: PathLike | None = None) -> BackupResult:
    """Copy the newest commit to `folder`, or bring an earlier backup there up to it.

    Writers may run meanwhile. With `keyring`, the keyring goes to that folder instead.
    """
    vault, folder = vault_of(memory), _absolute(folder)
    keyrings = check_backup_folders(vault, folder, None if keyring is None else _absolute(keyring))
    with viewing(memory) as contents:
        snapshot = contents.snapshot
        note_read(memory, contents, "backup", np.flatnonzero(contents.records.stored))
        copied = write_backup(vault, snapshot, folder, keyrings)
        return BackupResult(snapshot.root.sequence, len(snapshot.refs()), copied)


def restore(
    folder: PathLike,
    path: PathLike = "featmem-memory",
    *,
    keyring: PathLike | None = None,
    receipts: PathLike | Iterable[PathLike] = (),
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
    if relearn:
        lessons.check_device(device)
    with _reading_backup(folder):
        source = Vault.open(_absolute(folder), Identity(find_home(home)), passphrase)
    if keyring is not None:
        source.keyring_folder = _absolute(keyring)
    live = Vault(_absolute(path), source.identity, source.keys, source.memory_id)
    files = [receipts] if isinstance(receipts, str | os.PathLike) else receipts
    given = [_read_receipt(_absolute(file), source.memory_id) for file in files]
    with _reading_backup(folder), source.snapshot() as snapshot:
        if not snapshot.base.head.is_backup:
            raise InputError(f"{folder} is not a backup. Name a folder that `backup` wrote.")
        snapshot.root.check_writable()
        since = _since_backup(Contents(snapshot), newest_sighting(live), given)
        if not without_erasures:
            _check_complete(Contents(snapshot), since, has_receipts=bool(given))
        prepare_to_restore(live)
        with live.locks.writing():
            if newest_sighting(live) != since.seen:
                raise InputError("The memory changed while the restore started. Run it again.")
            lists = [receipt["holder_lists"] for receipt in given]
            with restoring(live, snapshot, since.seen, lists) as transaction:
                erased = _commit_restored(Changes(transaction), since)
    with Memory(live) as memory:
        if relearn:
            lessons.relearn(memory, device, progress)
        with viewing(memory) as contents:
            return RestoreResult(
                memory_id=memory.id,
                commit=snapshot.root.sequence,
                lost_commits=since.commits,
                erasures=len(since.erasures),
                erased=erased,
                records=int(contents.records.stored.sum()),
                model=max(contents.models.numbers(), default=None),
                warnings=_peer_warnings(contents, since),
            )


@contextmanager
def _reading_backup(folder: PathLike) -> Iterator[None]:
    """The vault's own messages would blame the memory, and advise a restore or `init`."""
    try:
        yield
    except NoMemoryError:
        raise InputError(
            f"There is no backup at {folder}. Name a folder that `featmem backup` finished writing."
        ) from None
    except DamagedFileError as error:
        raise DamagedError(
            f"The backup {folder} is damaged: {error.file} {error.problem}. Nothing was restored. "
            "Use another backup."
        ) from None


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def _read_receipt(path: Path, memory_id: str) -> Json:
    with explained(f"read the receipt {path}"):
        data = path.read_bytes()
    try:
        fields = json.loads(data)
        receipt: Json = fields.get("receipt", fields)  # The whole output of `erase --json` will do.
        check_format(receipt, f"The receipt {path}")
        if erasure.is_receipt_of(memory_id, receipt):
            return receipt
    except NewerFormatError:
        raise
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise InputError(f"{path} is not a receipt. Give a file that `erase` wrote.") from None
    raise DamagedError(f"The receipt {path} was altered, or is another memory's. Use the original.")


def _witnessed(seen: Sighting, memory_id: str) -> list[Json]:
    """The witness is plain text, and one changed digit in it would erase the wrong records."""
    with suppress(LookupError, TypeError):
        erasures: list[Json] = seen.mirrored[ERASURES_KEY]["receipts"]
        receipts = ({"erasure": signed, "holder_lists": seen.holder_lists} for signed in erasures)
        if all(erasure.is_receipt_of(memory_id, receipt) for receipt in receipts):
            return erasures
    raise DamagedError(
        f"The witness {memory_id}.json in FEATMEM_HOME is damaged. Delete it, and give every "
        "later erasure's --receipt."
    )


def _since_backup(contents: Contents, seen: Sighting | None, receipts: list[Json]) -> _Since:
    snapshot = contents.snapshot
    known = [receipt["erasure"] for receipt in receipts]
    known += _witnessed(seen, snapshot.memory_id) if seen else []
    applied = {signed["signature"] for signed in contents.erasures.receipts}
    later = {signed["signature"]: signed for signed in known if signed["signature"] not in applied}
    erasures = sorted(later.values(), key=lambda signed: signed["counters"]["erasure"])
    if seen is None or seen.is_before(snapshot):
        return _Since(seen, None, erasures)
    return _Since(seen, max(seen.sequence - snapshot.root.sequence, 0), erasures)


def _check_complete(contents: Contents, since: _Since, *, has_receipts: bool) -> None:
    numbers = {signed["counters"]["erasure"] for signed in since.erasures}
    if missing := set(range(contents.counters.erasure + 1, max(numbers, default=0))) - numbers:
        gap = f"The receipt of erasure {min(missing)} is missing"
    elif since.commits is None and not has_receipts:
        gap = "This machine has no witness of what was erased after the backup"
    else:
        return
    raise InputError(
        f"{gap}, so erased patients could come back. Give every later erasure's --receipt; "
        "if there was none, or you accept the risk, add --without-erasures."
    )


def _witnessed_peers(since: _Since) -> Json:
    seen = since.seen
    return dict(seen.mirrored.get(PEERS_KEY, {})) if seen and since.commits is not None else {}


def _peer_warnings(contents: Contents, since: _Since) -> list[str]:
    warnings = [
        f"The peer with the fingerprint {key} was added after the backup. Add its card again."
        for key, known in _witnessed_peers(since).items()
        if known["trusted"] and not known["bundles"] and not contents.peers.with_fingerprint(key)
    ]
    return warnings + sharing.all_warnings(contents, sharing.standings(contents))


def _recall_peers(changes: Changes, witnessed: Json) -> None:
    changes.peers.witnessed |= witnessed
    for peer in changes.peers.accounts:
        if known := witnessed.get(peer.fingerprint):
            is_idle = peer.removed and known["bundles"] == peer.bundles_sent
            if is_idle and not sharing.misses_restore(changes, peer):
                peer.heard = changes.writer.generation  # It got no record that the ledger forgot.
            peer.removed |= not known["trusted"]
            peer.bundles_sent = max(peer.bundles_sent, known["bundles"])


def _commit_restored(changes: Changes, since: _Since) -> int:
    seen, unseen = since.seen, since.erasures
    if seen and since.commits is not None:
        witnessed = seen.mirrored[ERASURES_KEY]
        changes.erasures.blocked = witnessed["blocked"]  # It knows who has consented again, too.
        signatures = {signed["signature"] for signed in witnessed["receipts"]}
        unseen = [signed for signed in unseen if signed["signature"] not in signatures]
    erased = erasure.erase_again(changes, since.erasures, blocking=unseen)
    _recall_peers(changes, _witnessed_peers(since))

    known = [vars(changes.counters), *(signed["counters"] for signed in since.erasures)]
    known += [seen.mirrored[COUNTERS_KEY]] if seen else []
    jumps = _RECORD_JUMP | (_OTHER_JUMPS if since.commits is None or unseen else {})
    for series in vars(changes.counters):
        last = max(counters[series] for counters in known)
        setattr(changes.counters, series, last + jumps.get(series, 0))
    counts = {"erasures": len(since.erasures), "erased": erased}
    counts["witnessed"] = seen.sequence if seen else 0
    # The erasures' own entries are lost with the later commits, so this one names their records.
    ranges = id_sets.to_ranges(erasure.erased_ids(since.erasures))
    changes.commit(Event("restore", counts, ranges))
    return erased
