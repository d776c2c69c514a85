"""`erase`."""

import json
import sys
from getpass import getpass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import featmem
from featmem.errors import FeatmemError, UsageError

from .commands import command, group
from .invocation import Invocation, first_line, has_terminal
from .options import Device, NoRelearn, flag, option
from .terminal import count_of, note, progress_bar, say

if TYPE_CHECKING:
    from featmem import Erasure

app = group()


@command(app, "erase", "erase --patient - --receipt receipt.json")
def erase(
    call: Invocation,
    patient: Annotated[
        str | None,
        option("ID", "A patient's records. `-` asks for the id, or reads it from input."),
    ] = None,
    patient_file: Annotated[Path | None, option("FILE", "Read the patient's id here.")] = None,
    issuer: Annotated[str | None, option("NAME", "Who issued the id, if several did.")] = None,
    file: Annotated[Path | None, option("PATH", "The records of this image.")] = None,
    site: Annotated[str | None, option("S", "A site's records.")] = None,
    episode: Annotated[int | None, option("N", "An episode's records.")] = None,
    everything: Annotated[bool, flag("--all", "Every record.")] = False,
    no_block: Annotated[bool, flag("--no-block", "Let `ingest` store them again.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Only show what would go.")] = False,
    no_relearn: NoRelearn = False,
    receipt: Annotated[Path | None, option("FILE", "Save the signed receipt here too.")] = None,
    device: Device = None,
) -> None:
    """Erase records and every model that they shaped, then relearn."""
    from featmem.workflows.erase import relearn_after
    from featmem.workflows.tables import check_output

    if receipt:
        check_output(receipt)
        if receipt.exists():
            raise UsageError(f"{receipt} exists, and may be another receipt. Name a new file.")
    with call.open() as memory:
        target: dict[str, Any] = {"patient": _patient_id(patient, patient_file), "issuer": issuer}
        target |= {"file": file, "site": site, "episode": episode, "all": everything}
        plan = featmem.erase(memory, dry_run=True, **target)
        if dry_run:
            call.finish(plan, lambda: say(f"Would erase {_extent(plan)}.{_caveat(plan)}"))
        note(f"This erases {_extent(plan)}.{_caveat(plan)}")
        call.confirm("Erase for good?")
        result = featmem.erase(memory, block=not no_block, relearn=False, **target)
        # The receipt comes before relearning, which takes long and may be interrupted.
        signed = json.dumps(result.receipt)
        if not call.as_json:
            say(f"Erased {_extent(result)}. The signed receipt, which holds no identifier:")
            say(signed)
        try:
            if receipt:
                _save(signed, receipt)
            if not no_relearn:
                with progress_bar() as progress:
                    result = relearn_after(memory, result, device, progress)
        except (FeatmemError, KeyboardInterrupt):
            note("The erasure itself is complete. `featmem update` does what is left to relearn.")
            if call.as_json:
                note(f"Receipt: {signed}")
            raise

    def summarise() -> None:
        say("No model is left." if result.model is None else f"The model is now {result.model}.")
        if no_relearn and result.models:
            say("Next: `featmem update` relearns the deleted versions.")
        say("Backups keep these records until `featmem backup` brings each up to date.")

    call.finish(result, summarise)


def _patient_id(given: str | None, file: Path | None) -> str | None:
    if file and given is not None:
        raise UsageError("Give only one of --patient and --patient-file.")
    if given == "-":
        return getpass("Patient id (not shown): ") if has_terminal() else sys.stdin.readline()
    return first_line(file) if file else given


def _extent(erasure: "Erasure") -> str:
    parts = [f"{count_of(erasure.erased, 'record')} of {count_of(erasure.patients, 'patient')}"]
    if erasure.statistics:
        parts.append(f"{count_of(erasure.statistics, 'shard')} of class statistics")
    shaped = ", ".join(map(str, erasure.models))
    parts.append(f"{count_of(len(erasure.models), 'model version')}" + (shaped and f" ({shaped})"))
    return " and ".join(parts)


def _caveat(erasure: "Erasure") -> str:
    if erasure.exact or not erasure.models:
        return ""
    return (
        " --keep has destroyed features, so one new version is learned from the kept records and "
        "the untouched statistics. It may be a little less accurate."
    )


def _save(signed: str, path: Path) -> None:
    from featmem.vault.disk import explained

    with explained(f"write the receipt to {path}"):
        path.write_text(signed + "\n", encoding="utf-8")
