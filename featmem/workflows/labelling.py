"""What is known of an image besides its picture: labels, patient, split and label keys."""

import os
import re
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath

from featmem.errors import UsageError
from featmem.imaging.header import Header
from featmem.imaging.keys import image_keys
from featmem.imaging.matching import Matcher
from featmem.imaging.sheet import Sheet, read_sheet
from featmem.imaging.sources import Source
from featmem.labels import Labels, class_key
from featmem.memory.contents import Contents
from featmem.memory.memory import PathLike
from featmem.memory.pseudonyms import normal_id
from featmem.memory.records import SPLITS, TEST, TRAIN
from featmem.workflows.progress import count_of

_SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "test", "testing"), TEST),
}
_NO_FINDING = (class_key("No Finding"), "no_finding", "no-finding")
_LISTED_LINES = 8


@dataclass(frozen=True)
class LabelOptions:
    labels: PathLike | None = None
    """A sheet, "folders" or "none". By default, folders label everything but DICOM."""
    key_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    patient_from: str | None = None
    split: str = "auto"

    def __post_init__(self) -> None:
        if self.split not in ("auto", *SPLITS):
            raise UsageError(f"--split cannot be {self.split!r}. Choose auto, train or test.")
        if not self.sheet and (self.key_column or self.label_column or self.patient_column):
            raise UsageError("The column options describe a label sheet. Name it with --labels.")
        try:
            if self.patient_from is not None and not re.compile(self.patient_from).groups:
                raise re.error("it has no group")
        except re.error as error:
            raise UsageError(
                f"--patient-from is not usable: {error}. Give a regular expression with the id "
                r"in parentheses, such as '(\d+)_'."
            ) from None

    @property
    def sheet(self) -> Path | None:
        return None if self.labels in (None, "folders", "none") else Path(self.labels or "")

    def read_sheet(self, *, multi_label: bool) -> Sheet | None:
        if self.sheet is None:
            return None
        return read_sheet(
            self.sheet,
            multi_label=multi_label,
            key_column=self.key_column,
            label_column=self.label_column,
            patient_column=self.patient_column,
        )


@dataclass(frozen=True, repr=False)
class Facts:
    labels: Labels
    patient: int
    """The pseudonym, or 0 if nothing names the patient."""
    issuer: str
    split: int | None
    """None if the patient's pseudonym is to decide."""
    keys: dict[str, int]


class Labeller:
    """Refuses an ambiguous sheet when it is made, and may then be asked from any thread."""

    def __init__(self, options: LabelOptions, contents: Contents, sources: list[Source]) -> None:
        self._options = options
        self._about = contents.about
        self._pseudonyms = contents.pseudonyms
        self._digest = lru_cache(maxsize=4096)(contents.pseudonyms.label_key)
        self._lock = threading.Lock()
        self._folders = frozenset(name for source in sources if (name := _class_folder(source)))
        self.sheet = options.read_sheet(multi_label=self._about.multi_label)
        self.matcher = Matcher(self.sheet, self._digest) if self.sheet else None
        if self.matcher:
            self.matcher.check((source.name, self._keys(source)) for source in sources)

    def facts(self, source: Source, header: Header) -> Facts:
        keys = self._keys(source, header)
        from_path = self._patient_in_path(source)
        if from_path:
            keys |= self._keys(source, patient=from_path)
        with self._lock:
            entry = self.matcher.match(keys) if self.matcher else None
        patient_id = from_path or normal_id(entry.patient if entry else "") or header.patient_id
        if patient_id != header.patient_id and not from_path:
            keys |= self._keys(source, patient=patient_id)
        issuer = header.issuer or self._about.site
        return Facts(
            labels=entry.labels if entry else self._folder_labels(source, header),
            patient=self._pseudonyms.patient(issuer, patient_id) if patient_id else 0,
            issuer=issuer,
            split=self._split(source, entry.split if entry else None),
            keys=keys,
        )

    def _keys(
        self, source: Source, header: Header | None = None, *, patient: str = ""
    ) -> dict[str, int]:
        ids = {"patient": patient}
        if header:
            ids = {
                "sop": header.sop_uid,
                "series": header.series_uid,
                "study": header.study_uid,
                "accession": header.accession,
                "patient": header.patient_id,
            }
        texts = image_keys(source.relative, root=_root_name(source), **ids)
        return {kind: self._digest(kind, text) for kind, text in texts.items()}

    def _patient_in_path(self, source: Source) -> str:
        if pattern := self._options.patient_from:
            # Below PATH first, so that a number in the folders above is not taken for the id.
            for path in (source.relative, PurePath(source.name)):
                if match := re.search(pattern, path.as_posix()):
                    return normal_id(match.group(1) or "")
        return ""

    def _folder_labels(self, source: Source, header: Header) -> Labels:
        choice = self._options.labels
        by_folder = choice == "folders" or (choice is None and not header.is_dicom)
        if not by_folder or not (name := _class_folder(source)):
            return Labels()
        if not self._about.multi_label:
            return Labels(frozenset([name]))
        findings = {folder for folder in self._folders if class_key(folder) not in _NO_FINDING}
        return Labels(frozenset(findings & {name}), frozenset(findings - {name}))

    def _split(self, source: Source, from_sheet: str | None) -> int | None:
        if chosen := from_sheet if self._options.split == "auto" else self._options.split:
            return SPLITS.index(chosen)
        folders = (folder.strip().casefold() for folder in reversed(source.relative.parts[:-1]))
        return next((_SPLIT_FOLDERS[name] for name in folders if name in _SPLIT_FOLDERS), None)


def _root_name(source: Source) -> str:
    """The name of the folder or archive that the user gave as PATH, also if it was `.`."""
    parts = PurePath(os.path.normpath(Path(source.name).absolute())).parts
    return re.sub(r"(?i)\.zip$", "", parts[-len(source.relative.parts) - 1])


def _class_folder(source: Source) -> str:
    folders = (folder.strip() for folder in reversed(source.relative.parts[:-1]))
    return next((name for name in folders if name.casefold() not in _SPLIT_FOLDERS), "")


def sheet_warnings(sheet: Sheet | None, matcher: Matcher | None) -> list[str]:
    if not sheet or not matcher:
        return []
    warnings = matcher.warnings()
    if unmatched := matcher.unmatched_rows():
        warnings.append(
            f"{count_of(len(unmatched), 'sheet row')} matched no image: line {_some(unmatched)}. "
            "If that is unexpected, check --key-column."
        )
    if sheet.conflicts:
        lines = _some([line for group in sheet.conflicts for line in group])
        warnings.append(
            f"The sheet contradicts itself about {count_of(len(sheet.conflicts), 'key')}, which "
            f"got no label: line {lines}. Correct it, then run `featmem label`."
        )
    return warnings


def _some(lines: list[int]) -> str:
    return ", ".join(map(str, lines[:_LISTED_LINES])) + (", ..." if lines[_LISTED_LINES:] else "")
