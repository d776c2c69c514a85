"""The operations that faults are injected into, on a memory that has learned one episode."""

import featmem
from tests.support import tiny_backbone, write_pictures
from tests.trust.helpers import ids_in

KINDS = ("rows", "columns")


def _ingest(memory, pictures):
    featmem.ingest(memory, pictures, patient_from=r"p(\d+)_", split="train", device="cpu")


OPERATIONS = {
    "ingest": lambda memory, pictures: _ingest(memory, pictures / "third"),
    "update": lambda memory, _: featmem.update(memory, keep=3, epochs=1, device="cpu"),
    "erase": lambda memory, _: featmem.erase(memory, patient="1", device="cpu"),
    "rotate": lambda memory, _: featmem.key_rotate(memory, deep=True),
}


def prepare(root, pictures):
    for start, name in enumerate(("first", "second", "third")):
        write_pictures(pictures / name, KINDS, 6, start=6 * start)
    options = {"backbone": tiny_backbone(), "size": 16, "no_passphrase": True}
    memory = featmem.init(root / "memory", site="General", home=root / "home", **options)
    _ingest(memory, pictures / "first")
    featmem.update(memory, epochs=1, device="cpu")
    _ingest(memory, pictures / "second")
    ids_in(memory)  # Leaves a note for the operation to fold.


def reopen(root):
    return featmem.open(root / "memory", home=root / "home", backbone=tiny_backbone())
