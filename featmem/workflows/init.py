"""`init`: a new memory, and an identity if there is none."""

from pathlib import Path
from typing import TYPE_CHECKING

from featmem.errors import UsageError
from featmem.memory.contents import About, Changes
from featmem.memory.memory import Memory, PathLike
from featmem.recipe import check_window
from featmem.vault.identity import Identity, Passphrase, find_home
from featmem.vault.log import Event
from featmem.vault.vault import check_vacant, found

if TYPE_CHECKING:
    from torch import nn


def init(
    path: PathLike = "featmem-memory",
    *,
    site: str,
    backbone: "str | nn.Module" = "resnet18",
    weights: PathLike | None = None,
    tap: str = "stats",
    size: int | None = None,
    window: tuple[float, float] | None = None,
    multi_label: bool = False,
    passphrase: Passphrase = None,
    no_passphrase: bool = False,
    home: PathLike | None = None,
) -> Memory:
    """Make a memory at `path` and return it open. The arguments are those of `featmem init`.

    Pictures can be rebuilt from a map tap such as `layer3`.
    """
    if not site.strip():
        raise UsageError("--site is empty. Give the name of your hospital or department.")
    folder, identity = Path(path).expanduser().absolute(), Identity(find_home(home))
    if identity.home.resolve().is_relative_to(folder.resolve()):
        raise UsageError("The key must not lie inside the memory. Set FEATMEM_HOME elsewhere.")
    check_vacant(folder)
    check_window(window)
    keys = identity.create_or_unlock(passphrase, no_passphrase=no_passphrase)

    from featmem.extract.backbones import create_backbone

    recipe, sealed_weights = create_backbone(
        backbone, weights=Path(weights) if weights else None, tap=tap, size=size, window=window
    )
    with found(folder, identity, keys) as (vault, transaction):
        changes = Changes(transaction)
        changes.start(About(site.strip(), multi_label, recipe), sealed_weights, founder="founder")
        changes.commit(Event("init"))
    return Memory(vault, None if isinstance(backbone, str) else backbone)
