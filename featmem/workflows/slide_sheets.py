"""Label sheets as pathology writes them, for memories of outside features."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from featmem.errors import InputError
from featmem.imaging.sheet import Entry, Sheet
from featmem.imaging.sheet_cells import open_tables
from featmem.imaging.sheet_columns import header_key
from featmem.memory.contents import Contents
from featmem.workflows.labelling import LabelOptions

_EXTENSION = re.compile(r"(?i)(?<=.)\.(h5|hdf5|svs|ndpi|mrxs|scn|czi|vsi|vms|bif|qptiff|isyntax)$")
_HEADER_ROWS = 10
_SLIDE_COLUMNS = ("file(name)?|(file)?path", "(slide|wsi)(id|name)?", "caseid")


class _SlideOptions(LabelOptions):
    """A row may name a slide bare, by its scan's file, or by its features' file."""

    def read_sheet(self, contents: Contents) -> Sheet | None:
        if (sheet := super().read_sheet(contents)) is None:
            return None
        entries: dict[str, Entry] = {}
        for key, entry in sheet.entries.items():
            if (rival := entries.setdefault(_EXTENSION.sub("", key), entry)) is not entry:
                raise InputError(
                    f"Label sheet {sheet.name}: lines {rival.rows[0]} and {entry.rows[0]} name "
                    "one slide with two extensions. Remove one."
                )
        return replace(sheet, entries=entries)


def bare_name(name: str) -> str:
    """Without the extension of the features' file, nor that of the scan before it."""
    return _EXTENSION.sub("", _EXTENSION.sub("", name))


def for_slides(options: LabelOptions) -> LabelOptions:
    """Pathology's sheets call the image `slide_id` and the patient `case_id`."""
    rows: list[list[str]] = []
    if options.sheet and options.sheet.is_file():
        # Reading the sheet proper says what is wrong with it.
        with suppress(InputError), open_tables(options.sheet) as tables:
            for table in tables:
                with suppress(InputError):
                    rows += (cells for _, cells in islice(table.rows(), _HEADER_ROWS))
    headers = (row for row in rows if len(row) > 1 and _column(row, *_SLIDE_COLUMNS))
    header = next(headers, [])
    key = _column(header, *_SLIDE_COLUMNS)
    case = None if _column(header, "(patient|subject)(id)?") else _column(header, "caseid")
    return _SlideOptions(
        options.labels or "none",
        options.key_column or key,
        options.label_column,
        options.patient_column or case,
        options.patient_from,
        options.split,
    )


def _column(header: list[str], *patterns: str) -> str | None:
    found = (name for p in patterns for name in header if re.fullmatch(p, header_key(name)))
    return next(found, None)
