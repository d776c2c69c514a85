"""Reading what a later featmem wrote: ignoring what is optional, and refusing what is not."""

import dataclasses
from typing import TYPE_CHECKING, TypeVar

from featmem.errors import InputError
from featmem.vault.sealing import Json

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Stored = TypeVar("Stored", bound="DataclassInstance")

FORMAT = 1


class NewerFormatError(InputError):
    """Never to be taken for damage, whose remedies delete or replace things."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Upgrade featmem.")


def check_format(fields: Json, what: str) -> None:
    """Comes before any other field is looked at, since a later format may have none of them."""
    if (found := fields.get("format", FORMAT)) > FORMAT:
        raise NewerFormatError(f"{what} has format {found}, and this featmem reads format {FORMAT}")


def from_stored(cls: type[Stored], fields: Json) -> Stored:
    """A dataclass whose field names are those of the format. Fields unknown here are ignored."""
    known = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in fields.items() if name in known})
