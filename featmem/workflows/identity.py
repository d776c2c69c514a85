"""This machine's identity, which exists apart from any memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from featmem.errors import UsageError, explained
from featmem.paths import user_path
from featmem.vault.holders import fingerprint
from featmem.vault.identity import Identity, Passphrase, find_home
from featmem.vault.vault import load_keyring


@dataclass(frozen=True)
class Introduction:
    public_key: str
    fingerprint: str
    identity: str
    """The identity file's path."""
    pinned: str | None


def find_identity() -> Identity:
    return Identity(find_home(None))


def ask_once(passphrase: Callable[[], str]) -> str | None:
    """The passphrase, if the identity has one, asked for before a progress bar can hide it."""
    return passphrase() if find_identity().has_passphrase else None


def introduce(
    memory: Path, *, pin: str | None, passphrase: Passphrase, no_passphrase: bool
) -> Introduction:
    """The public key for a holder to add. The identity is made if need be, and pins the memory."""
    pinned = pin and pin.strip().lower()
    if pinned is not None and not re.fullmatch("[0-9a-f]{32}", pinned):
        raise UsageError("--pin takes a memory's id: the 32 characters that `status` prints.")
    identity = find_identity()
    if not identity.exists():
        identity.create_or_unlock(passphrase, no_passphrase=no_passphrase)
    pinned = pinned or _about_to_join(user_path(memory), identity.public)
    if pinned:
        identity.pin(pinned)
    return Introduction(identity.public, fingerprint(identity.public), str(identity.path), pinned)


def change_passphrase(old: Passphrase, new: Callable[[], str] | None) -> Path:
    identity = find_identity()
    keys = identity.unlock(old)
    chosen = new and new()
    if chosen == "":
        raise UsageError(
            "No new passphrase was given. Type one in a terminal, give --new-passphrase-file, "
            "or remove it with --no-passphrase."
        )
    identity.change_passphrase(keys, chosen, no_passphrase=chosen is None)
    return identity.path


def _about_to_join(memory: Path, public: str) -> str | None:
    """The memory's id, unless it names this key already: that one could have been forged for it."""
    with explained(f"read {memory}"):
        if not (memory / "HEAD").exists():
            return None
        head, keyring = load_keyring(memory, memory / "keys")
    return None if public in keyring.holders else head.memory_id
