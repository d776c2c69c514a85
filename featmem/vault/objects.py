"""Immutable sealed objects, each under its own key and named by the hash of its ciphertext."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidTag

from featmem.vault import disk
from featmem.vault.damage import MISSING, DamagedFileError
from featmem.vault.sealing import new_key, seal_in_parts, sha256, unseal


class Ref(NamedTuple):
    """What a parent knows of an object. Whoever lacks it cannot open the object."""

    hash: str
    key: str
    size: int

    def __repr__(self) -> str:
        return f"Ref({self.hash})"


def file_of(name: str) -> str:
    return f"objects/{name[:2]}/{name}"


class Objects:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checks_hashes = False
        """Only a present or former holder can seal under an object's key, so `get` skips this."""

    def put(self, kind: str, plain: bytes | memoryview) -> Ref:
        key = new_key()
        parts = seal_in_parts(key, kind, plain)
        ref = Ref(sha256(*parts), key.hex(), sum(map(len, parts)))
        self._write(ref.hash, *parts)
        return ref

    def get(self, kind: str, ref: Ref) -> bytes:
        sealed = self.ciphertext(ref) if self.checks_hashes else self._read(ref)
        try:
            return unseal(bytes.fromhex(ref.key), kind, sealed)
        except InvalidTag:
            raise DamagedFileError(file_of(ref.hash), "was altered") from None

    def ciphertext(self, ref: Ref) -> bytes:
        sealed = self._read(ref)
        if sha256(sealed) != ref.hash:
            raise DamagedFileError(file_of(ref.hash), "was altered")
        return sealed

    def copy_from(self, source: "Objects", ref: Ref) -> bool:
        """Copy an object unless a sound copy is here already, and say whether it was copied."""
        try:
            self.ciphertext(ref)
        except DamagedFileError:
            self._write(ref.hash, source.ciphertext(ref))
            return True
        return False

    def has(self, name: str) -> bool:
        return (self.folder / file_of(name)).exists()

    def names(self) -> Iterator[str]:
        paths = self.folder.glob("objects/??/*")
        return (path.name for path in paths if path.name[:2] == path.parent.name)

    def sync(self, names: Iterable[str]) -> None:
        """Make the creation or removal of these objects durable."""
        for prefix in sorted({name[:2] for name in names}):
            disk.sync_folder(self.folder / "objects" / prefix)
        disk.sync_folder(self.folder / "objects")

    def remove(self, names: Iterable[str]) -> None:
        present = list(filter(self.has, set(names)))
        for name in present:
            (self.folder / file_of(name)).unlink()
        if present:
            self.sync(present)

    def _write(self, name: str, *parts: bytes) -> None:
        path = self.folder / file_of(name)
        path.parent.mkdir(exist_ok=True)
        disk.write(path, *parts)

    def _read(self, ref: Ref) -> bytes:
        try:
            with (self.folder / file_of(ref.hash)).open("rb", buffering=0) as file:
                if file.seek(0, 2) != ref.size:
                    raise DamagedFileError(file_of(ref.hash), "has the wrong size")
                file.seek(0)
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedFileError(file_of(ref.hash), MISSING) from None
