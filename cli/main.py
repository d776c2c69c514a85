"""The `featmem` program, and how every failure becomes one message and an exit code."""

import gc
import json
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from featmem.errors import FeatmemError, UsageError
from featmem.version import VERSION

from . import audit, demo, erase, images, init, keys, learning, listen, memories, plain_files, sites
from .commands import group
from .terminal import note

app = group("Keep a classifier learning without keeping images.", "demo", add_completion=True)
for commands in (demo, init, images, listen, learning, erase, memories, sites, plain_files):
    app.add_typer(commands.app)
_GROUPS = {"audit": audit.app, "key": keys.app, "peer": sites.peers}
for name, members in _GROUPS.items():
    app.add_typer(members, name=name)

_INTERRUPTED_CODE = 130
_INTERRUPTED = "Interrupted. The memory is as its last commit left it; run the command again."


def _show_version(asked: bool) -> None:
    if asked:
        print(f"featmem {VERSION}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    names_no_command = " ".join(arguments) in ("", *_GROUPS)
    try:
        code = app(
            [*arguments, *["--help"] * names_no_command], prog_name="featmem", standalone_mode=False
        )
        if code != _INTERRUPTED_CODE:
            return int(code or 0)
        message, code = _INTERRUPTED, FeatmemError.exit_code
    except (KeyboardInterrupt, typer.Abort):
        message, code = _INTERRUPTED, FeatmemError.exit_code
    except FeatmemError as error:
        message, code = str(error), error.exit_code
    except typer.TyperException as error:
        message, code = _usage_message(error), UsageError.exit_code
    except MemoryError:
        message, code = "Out of memory. Close other programs and run the command again.", 1
    except Exception as error:
        message, code = _internal_message(error), FeatmemError.exit_code
    note(f"Error: {message}")
    if "--json" in arguments:
        print(json.dumps({"error": message}))
    return int(code)


def _usage_message(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    problem, command = error.format_message(), context.command_path if context else "featmem"
    if command == "featmem" and problem.startswith("No such option"):
        return (
            f"{problem.rstrip('.')}. Options go after the command, as in `featmem status --json`."
        )
    return f"{problem}{'' if problem.endswith(('.', '?', ')')) else '.'} See `{command} --help`."


def _internal_message(error: Exception) -> str:
    """The place and the type only: an exception's text may quote a patient's data."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"featmem met a fault of its own: {type(error).__name__} at "
        f"{Path(place.filename).name}:{place.lineno}. The memory is as its last commit left it. "
        "Please report this line."
    )


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Idle torch threads would otherwise spin on the cores that decoding needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    code = run(sys.argv[1:])
    gc.freeze()  # Or Python would spend half a second on collecting torch's objects as it exits.
    sys.exit(code)
