"""Stored digests cannot be computed again, so their definitions in docs/format.md are for good."""

import hmac

import numpy as np

from featmem.labels import class_key
from featmem.memory.pseudonyms import Pseudonyms, automatic_split

SECRET = bytes(range(32))
KEYED = Pseudonyms(SECRET)
SEVEN = (7).to_bytes(8, "little")


def digest(purpose, data):
    mac = hmac.digest(SECRET, f"featmem/1/{purpose}\0".encode() + data, "sha256")
    return int.from_bytes(mac[:8], "little")


def test_each_purpose():
    assert KEYED.patient(" North", "\uff21u\u03087\0") == digest("patient", "North\0Aü7".encode())
    assert KEYED.file(b"hash") == digest("file", b"hash")
    assert KEYED.picture(b"hash") == digest("picture", b"hash")
    assert KEYED.label_key("sop", "1.2") == digest("key/sop", b"1.2")
    assert KEYED.blocked(7) == f"{digest('blocked', SEVEN):016x}"
    theirs = KEYED.for_peer("ab-cd", np.array([7, 0], np.uint64))
    assert theirs.tolist() == [digest("peer/ab-cd", SEVEN), 0]


def test_a_patient_is_for_testing_if_the_upper_half_is_a_multiple_of_five():
    patients = np.array([upper << 32 | 2**32 - 1 for upper in range(6)], np.uint64)
    assert automatic_split(patients).tolist() == [1, 0, 0, 0, 0, 1]


def test_a_class_keeps_its_key():
    assert class_key(" \uff2dass  Gro\u0308ße") == "massgrösse"
