"""CSV files that users asked for, in which their text stays text."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from featmem.errors import UsageError
from featmem.vault.disk import explained

Row = Iterable[object]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_rows(file: TextIO, rows: Iterable[Row]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def check_output(path: Path, inputs: Iterable[Path | str | None] = ()) -> None:
    """Refuse, before the work is done, an output that cannot or must not be written."""
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}. Name a file in a folder that exists.")
    if path.exists() and any(
        given and Path(given).exists() and path.samefile(given) for given in inputs
    ):
        raise UsageError(f"{path} is one of the inputs. Name another file to write to.")


@contextmanager
def table_file(path: Path | None, header: Row) -> Iterator[Callable[[Iterable[Row]], None]]:
    """A function that appends rows to the file, or forgets them if there is none."""
    if path is None:
        yield lambda _: None
        return
    with explained(f"write {path}"):
        file = path.open("w", newline="", encoding="utf-8", errors="backslashreplace")

    def append(rows: Iterable[Row]) -> None:
        with explained(f"write {path}"):
            write_rows(file, rows)
            file.flush()

    try:
        append([header])
        yield append
    finally:
        with explained(f"write {path}"):
            file.close()
