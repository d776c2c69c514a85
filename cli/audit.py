"""`audit`."""

from typing import TYPE_CHECKING

import featmem
from featmem.errors import DamagedError

from .commands import command, group
from .invocation import Invocation, as_fields
from .terminal import count_of, note, say

if TYPE_CHECKING:
    from featmem import Verification

app = group("Check the memory, and trace what it holds.")


@command(app, "verify", "audit verify")
def verify(call: Invocation) -> None:
    """Read and check every byte, signature and link of the log."""
    with call.open() as memory:
        result = featmem.audit_verify(memory)
    if result.ok:
        sound = f"{count_of(result.objects, 'object')} and a log of {result.entries:,} entries"
        call.finish(result, lambda: say(f"The memory is sound: {sound}."))
    error = "The memory is damaged. `featmem restore` brings back a backup."
    note(f"Error: {error}")
    fields = {**as_fields(result), "error": error}
    call.finish(fields, lambda: _show_damage(result), code=DamagedError.exit_code)


def _show_damage(result: "Verification") -> None:
    for damage in result.damage:
        ids = ", ".join(f"{first}-{last}" for first, last in damage.records)
        say(f"{damage.file} {damage.problem}: {damage.affects}{ids and f' of records {ids}'}")
