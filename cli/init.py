"""`init`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import featmem

from .commands import command, group
from .invocation import Invocation, as_fields
from .options import NoPassphrase, Window, flag, lower_case, option, parse_window
from .terminal import note, say, warn

if TYPE_CHECKING:
    from featmem import Recipe

app = group()


@command(app, "init", 'init --site "General Hospital"')
def init(
    call: Invocation,
    site: Annotated[str, option("NAME", "Your hospital or department.")],
    backbone: Annotated[
        str, option("B", "resnet18, resnet50, dinov2-small, vit-b16, a timm name or a hub id.")
    ] = "resnet18",
    weights: Annotated[Path | None, option("F", "A safetensors file, for use offline.")] = None,
    tap: Annotated[
        str, option("T", "stats, pooled, or a map such as layer3.", callback=lower_case)
    ] = "stats",
    size: Annotated[int | None, option("N", "The picture's side.  [default: 224]")] = None,
    window: Window = None,
    multi_label: Annotated[bool, flag("--multi-label", "Several findings an image.")] = False,
    no_passphrase: NoPassphrase = False,
) -> None:
    """Make a memory, and an identity if there is none."""
    from featmem.workflows.identity import find_identity

    if re.fullmatch(r"layer\d", tap):
        note(f"Warning: recognisable images can be rebuilt from the {tap} map by any key holder.")
        call.confirm("Store feature maps all the same?")
    identity = find_identity()
    is_new = not identity.exists()
    memory = featmem.init(
        call.memory,
        site=site,
        backbone=backbone,
        weights=weights,
        tap=tap,
        size=size,
        window=parse_window(window),
        multi_label=multi_label,
        passphrase=lambda: call.passphrase(new=is_new),
        no_passphrase=no_passphrase,
    )
    note(f"Your key is {identity.path}. If it or its passphrase is lost, so is the memory.")
    note(
        "Add a recovery holder: run `featmem key show` with another FEATMEM_HOME, then "
        "`featmem key add recovery PUBLIC_KEY` here."
    )
    if not identity.has_passphrase:
        warn(["Your key has no passphrase. `featmem key passwd` sets one."])

    def summarise() -> None:
        say(f"Made the memory {memory.id} in {call.memory}: {describe_recipe(memory.recipe)}.")
        say("Next: `featmem ingest PATH` stores the features of your images.")

    call.finish({"memory_id": memory.id, "recipe": as_fields(memory.recipe)}, summarise)


def describe_recipe(recipe: "Recipe") -> str:
    window = f", window {recipe.window[0]:g}/{recipe.window[1]:g}" if recipe.window else ""
    values = " x ".join(f"{side:,}" for side in recipe.shape)
    return f"{recipe.backbone} at {recipe.size} px, tap {recipe.tap} ({values} values){window}"
