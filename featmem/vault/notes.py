"""Notes of reads. A reader cannot commit, so it leaves a note that the next commit logs."""

import hmac
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidTag

from featmem.vault import disk
from featmem.vault.holders import PrivateKeys, is_signed
from featmem.vault.log import Event
from featmem.vault.sealing import Json, canonical, context, seal, sha256, unseal


@dataclass(frozen=True, repr=False)
class Notes:
    folder: Path
    secret: bytes

    def leave(self, event: Event, reader: PrivateKeys) -> None:
        note = reader.sign("read", {**event.fields(), "nonce": secrets.token_hex(8)})
        sealed = seal(self._key(), "read", canonical(note))
        disk.make_folder(self.folder)
        disk.replace(self.folder / sha256(sealed), sealed)

    def waiting(self, folded: list[str], holders: list[str]) -> dict[str, Json | None]:
        """The notes that no entry holds yet, by file name. A damaged note is None."""
        notes: dict[str, Json | None] = {}
        for path in self.folder.glob("[0-9a-f]" * 64):
            if path.name not in folded:
                try:
                    notes[path.name] = self._open(path, holders)
                except FileNotFoundError:
                    continue  # A writer has folded it since the listing.
        return notes

    def remove(self, names: list[str]) -> None:
        present = [path for name in names if (path := self.folder / name).exists()]
        for path in present:
            path.unlink()
        if present:
            disk.sync_folder(self.folder)

    def _open(self, path: Path, holders: list[str]) -> Json | None:
        sealed = path.read_bytes()
        try:
            note: Json = json.loads(unseal(self._key(), "read", sealed))
        except (InvalidTag, ValueError):
            return None
        return note if sha256(sealed) == path.name and is_signed("read", note, holders) else None

    def _key(self) -> bytes:
        return hmac.digest(self.secret, context("reads"), "sha256")
