"""Authenticated encryption, hashing, and the one spelling of JSON that is hashed and signed."""

import hashlib
import json
from typing import Any

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor

Json = dict[str, Any]
HASH_GLOB = "[0-9a-f]" * 64


def context(kind: str) -> bytes:
    """Binds a ciphertext or signature to its purpose, so that it cannot stand in for another."""
    return f"featmem/1/{kind}".encode()


def new_key() -> bytes:
    return Cobblestone256Encryptor.generate_key()


def seal_in_parts(key: bytes, kind: str, plain: bytes | memoryview) -> tuple[bytes, bytes]:
    """The ciphertext in two parts, which spares large objects the copy that would join them."""
    encryptor = Cobblestone256Encryptor(key, context(kind))
    return encryptor.update(plain), encryptor.finalize()


def seal(key: bytes, kind: str, plain: bytes) -> bytes:
    return b"".join(seal_in_parts(key, kind, plain))


def unseal(key: bytes, kind: str, sealed: bytes) -> bytes:
    """Raises `InvalidTag`. Truncation shows only at `finalize`, so nothing is returned earlier."""
    decryptor = Cobblestone256Decryptor(key, context(kind))
    return decryptor.update(sealed) + decryptor.finalize()


def sha256(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
