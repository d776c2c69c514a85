"""Sites that know each other, and the bundles between them."""

from itertools import permutations

import featmem
from tests.support import bare_memory
from tests.trust.helpers import features_of


def site(folder, name, **options):
    memory = bare_memory(folder / name, home=folder / f"{name}-home", site=name.title(), **options)
    featmem.peer_card(memory, card_of(memory))
    return memory


def card_of(memory):
    return memory.path.with_suffix(".card")


def introduce(*memories):
    for one, other in permutations(memories, 2):
        featmem.peer_add(one, other.path.name, card_of(other))
    return memories


def new_file(memory):
    return memory.path.with_name(f"{len(list(memory.path.parent.glob('*.bundle')))}.bundle")


def bundle(sender, receiver, **options):
    path = new_file(sender)
    featmem.send(sender, to=receiver.path.name, out=path, **options)
    return path


def deliver(sender, receiver, **options):
    return featmem.receive(receiver, bundle(sender, receiver, **options), device="cpu")


def patients_in(memory):
    """Which of `admit`'s patients have a feature of class a here, told by its values."""
    held = {feature.tobytes() for batch in memory.read() for feature in batch.features}
    return [number for number in range(40) if features_of(number)[0].tobytes() in held]


def restored(memory, backup, home=None, **options):
    home = home or memory.path.with_name(f"{memory.path.name}-home")
    return featmem.restore(backup, memory.path, home=home, device="cpu", **options)
