"""Finds a sheet's header, and which column holds the key, the label, the patient and the split."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from featmem.errors import InputError
from featmem.imaging.keys import id_key
from featmem.imaging.sheet_cells import Row, Table

KeyRole = Literal["file", "sop", "series", "study", "accession", "any", "patient", "rsna"]

_HEADER_SEARCH_ROWS = 100
_LISTED_COLUMNS = 30

# Headers are compared as `header_key` gives them. In each list, an earlier pattern wins.
_PATIENT = (
    "(patient|pat|subject)(id|no|nr|number|identifier)|pid|mrn|medicalrecordnumber|patientenid",
    "patient|subject",
)
_KEYS: tuple[tuple[KeyRole, str], ...] = (
    ("file", "(image|img|dicom)?(file)?path|rel(ative)?path|fullpath|pfad"),
    ("file", "(image|img|dicom)?file(name)?|fname|datei(name)?|fichier|archivo"),
    ("file", "(image|img)(name|index|id)?|(file)?stem|fileid|isicid|idcode|dicomid|bild"),
    ("sop", "sop(instance)?(uid)?|(instance|image)uid"),
    ("series", "series(instance)?uid"),
    ("study", "study(instance)?uid"),
    ("accession", "accession(number|no|nr|num|id)?|acc(no|nr|num|number)"),
    ("any", "id|key|uid"),
    ("study", "study(id)?"),
    ("series", "series(id)?"),
    *(("patient", pattern) for pattern in _PATIENT),
    ("file", "name"),
)
_LABEL = (
    "labels?",
    "(finding|class)(labels?|names?)|findings?|class(es)?|diagnos[ie]s|dx|level|target|category"
    "|groundtruth|encodedpixels|diagnose|befund|klasse",
    "grade|pathology|disease",
)
_LESION = ("lesion(id)?",)
_SPLIT = ("(data)?split",)
# These often mean something else, such as the source of the data, so their values decide.
_MAYBE_SPLIT = ("(sub|data)?set|partition|fold|phase|usage|traintest",)
_BOX = re.compile("bbox.*|xmin|x")
_NEVER_A_FINDING = re.compile(
    "|(patient)?(sex|gender|age)|male|female|view(position)?|followup|fold|index|unnamed[0-9]+"
    "|[xywh]|[xy]m(in|ax)|width|height|frame|notes?|comments?|is(train|test|valid|val)"
)


@dataclass(frozen=True)
class ColumnOptions:
    """The columns that the user named."""

    key: str | None = None
    label: str | None = None
    patient: str | None = None


@dataclass(frozen=True)
class Columns:
    """A header and what its columns hold, by position.

    With no `label`, the labels are in those of `flags` that turn out to hold 0 and 1.
    """

    line: int
    names: list[str]
    key: int
    key_role: KeyRole
    label: int | None
    flags: list[int]
    patient: int | None
    split: int | None
    split_is_certain: bool
    has_boxes: bool


def header_key(name: str) -> str:
    """A header without letter case, spacing or punctuation."""
    return re.sub(r"[\W_]", "", id_key(name))


def listing(names: Iterable[str]) -> str:
    """Quoted names for a message."""
    quoted = [repr(name[:60]) for name in names if name]
    more = len(quoted) - _LISTED_COLUMNS
    return ", ".join(quoted[:_LISTED_COLUMNS]) + (f" and {more} more" if more > 0 else "")


def find_columns(tables: list[Table], options: ColumnOptions) -> tuple[Table, Columns]:
    """The table whose header is recognised best, and that header's columns."""
    headers = [
        (_header_score(row[1], options), table, row)
        for table in tables
        for row in _first_rows(table)
    ]
    if not headers:
        raise InputError("it is empty. It needs a header such as 'file,label' and rows below it.")
    score, table, (line, names) = max(headers, key=lambda header: header[0])
    if not score[0]:
        raise _no_header(max(headers, key=lambda header: len(header[2][1]))[2][1], options)
    rivals = dict.fromkeys(
        other.worksheet or "" for theirs, other, _ in headers if theirs[0] == score[0]
    )
    if len(rivals) > 1:
        raise InputError(
            f"the worksheets {listing(rivals)} all look like label sheets. "
            "Hide the others, or save the right one as a file of its own."
        )
    return table, _columns(line, names, options)


def _first_rows(table: Table) -> Iterable[Row]:
    try:
        yield from itertools.islice(table.rows(), _HEADER_SEARCH_ROWS)
    except InputError:
        # A wrong separator can unbalance quotes. With the right one, reading meets the error again.
        if table.worksheet is not None:
            raise


def _header_score(cells: list[str], options: ColumnOptions) -> tuple[int, int]:
    """How much a row looks like the header: a key and labels, a key alone, or neither."""
    keys = [header_key(cell) for cell in cells if cell]
    if options.key is not None:
        has_key = header_key(options.key) in keys
    else:
        has_key = any(_matching(keys, [pattern]) for _, pattern in _KEYS)
    if len(keys) < 2 or not has_key:
        return 0, 0
    has_label = header_key(options.label) in keys if options.label else _matching(keys, _LABEL)
    return 2 if has_label else 1, len(keys)


def _no_header(cells: list[str], options: ColumnOptions) -> InputError:
    # A row of data must not be echoed: it may name a patient.
    if any(re.search(r"\d{3}|\.\w{3}$", cell) for cell in cells):
        found = "The first line should name the columns, as in 'file,label'."
    else:
        found = f"Its columns are {listing(cells)}."
    if sum(map(bool, cells)) < 2:
        return InputError(
            "it has only one column. It needs a key and a label, as in 'file,label', "
            "separated by commas, semicolons or tabs."
        )
    if options.key is not None:
        return InputError(f"it has no column {options.key!r} (--key-column). {found}")
    return InputError(
        f"no header says which column names the images. {found} Choose one with --key-column."
    )


def _matching(keys: list[str], patterns: Iterable[str]) -> list[int]:
    """The columns that match the first pattern that any does."""
    for pattern in patterns:
        if found := [place for place, key in enumerate(keys) if re.fullmatch(pattern, key)]:
            return found
    return []


def _only(found: list[int], names: list[str], role: str) -> int | None:
    if len(found) > 1:
        rivals = [names[place] for place in found]
        choosable = role != "split" and len(set(rivals)) > 1
        remedy = f"Choose one with --{role}-column." if choosable else "Rename or remove one."
        raise InputError(f"the columns {listing(rivals)} could each hold the {role}. {remedy}")
    return found[0] if found else None


def _named(name: str, names: list[str]) -> list[int]:
    """The columns called `name`: exactly, or else but for case and punctuation."""
    return [place for place, other in enumerate(names) if other == name] or [
        place
        for place, other in enumerate(names)
        if other and header_key(other) == header_key(name)
    ]


def _chosen(name: str, names: list[str], role: str) -> int:
    place = _only(_named(name, names), names, role)
    if place is None:
        raise InputError(
            f"it has no column {name!r} (--{role}-column). Its columns are {listing(names)}."
        )
    return place


def _columns(line: int, names: list[str], options: ColumnOptions) -> Columns:
    keys = [header_key(name) for name in names]
    label: int | None = None
    flags: list[int] = []
    if options.label is not None:
        parts = [options.label] if _named(options.label, names) else options.label.split(",")
        flags = [_chosen(part, names, "label") for part in parts]
        if len(flags) == 1:
            label = flags.pop()
        for place in (*flags, label):
            if place is not None:
                keys[place] = ""  # A column that the user chose has no other role.

    if options.patient is not None:
        patient: int | None = _chosen(options.patient, names, "patient")
    else:
        patient = _only(_matching(keys, _PATIENT + _LESION), names, "patient")

    if options.key is not None:
        key: int | None = _chosen(options.key, names, "key")
    else:
        key = _only(_matching(keys, (pattern for _, pattern in _KEYS)), names, "key")
    if key is None:
        raise _no_header(names, options)
    fallback: KeyRole = "patient" if key == patient and options.patient else "any"
    role = next((role for role, pattern in _KEYS if re.fullmatch(pattern, keys[key])), fallback)

    certain = _matching(keys, _SPLIT)
    split = _only(certain or _matching(keys, _MAYBE_SPLIT)[:1], names, "split")
    has_boxes = any(_BOX.fullmatch(name) for name in keys)
    if options.label is None:
        found = [place for place in _matching(keys, _LABEL) if place != key]
        if {"target", "benignmalignant"} <= set(keys):  # SIIM-ISIC: `diagnosis` is mostly unknown.
            found = [keys.index("target")]
        label = _only(found, names, "label")
        if label is None:
            flags = [
                place
                for place, name in enumerate(keys)
                if place not in (key, patient, split)
                and not _NEVER_A_FINDING.fullmatch(name)
                and not _matching([name], (pattern for _, pattern in _KEYS))
            ]
    return Columns(line, names, key, role, label, flags, patient, split, bool(certain), has_boxes)
