"""The witness: this machine's note of the newest commit seen, against a memory put back whole."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from featmem.errors import DamagedError
from featmem.vault import disk
from featmem.vault.log import entry_hash
from featmem.vault.sealing import Json, canonical
from featmem.vault.snapshot import Snapshot

MIRRORED = "witnessed/"
"""Values under this prefix are JSON that the witness copies, so that they outlive a restore."""


@dataclass(frozen=True)
class Sighting:
    generation: int
    sequence: int
    entry: str | None
    holder_lists: list[Json]
    mirrored: Json

    def is_before(self, snapshot: Snapshot) -> bool:
        return (self.generation, self.sequence) < snapshot.position

    def is_after(self, snapshot: Snapshot) -> bool:
        return (self.generation, self.sequence) > snapshot.position

    def check(self, snapshot: Snapshot) -> None:
        """Refuse a snapshot that does not continue what was seen."""
        same_holders = snapshot.keyring.lists[: len(self.holder_lists)] == self.holder_lists
        if self.is_after(snapshot):
            problem = f"it is at commit {snapshot.root.sequence}"
        elif not same_holders:
            problem = "it has undone a change of holders"
        elif snapshot.root.generation == self.generation and self.entry != (
            snapshot.root.entry
            if snapshot.root.sequence == self.sequence
            else entry_hash(snapshot.entry(self.sequence))
        ):
            problem = "its history is another"
        else:
            return
        raise DamagedError(
            f"The memory was rolled back, or is an old copy: this machine has seen commit "
            f"{self.sequence}, but {problem}. Erased patients may be back in it. Use the newest "
            "copy, or return to a backup deliberately with `featmem restore`."
        )


class Witness:
    def __init__(self, home: Path, memory_id: str) -> None:
        self._path = home / "witnesses" / f"{memory_id}.json"

    def read(self) -> Sighting | None:
        try:
            return Sighting(**json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return None
        except (TypeError, ValueError):
            raise DamagedError(
                f"The witness {self._path} is damaged. If you are sure that the memory is the "
                "newest copy, delete the witness; it is written again."
            ) from None

    def record(self, snapshot: Snapshot) -> None:
        root = snapshot.root
        mirrored = {key: json.loads(snapshot.get(key)) for key in snapshot.keys(MIRRORED)}
        sighting = Sighting(
            root.generation, root.sequence, root.entry, snapshot.keyring.lists, mirrored
        )
        disk.make_folder(self._path.parent, mode=0o700)
        with FileLock(self._path.with_suffix(".lock")):
            seen = self.read()
            if seen is None or seen.is_before(snapshot):
                disk.replace(self._path, canonical(asdict(sighting)), mode=0o600)
