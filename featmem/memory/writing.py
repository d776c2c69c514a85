"""WRITE: checking a caller's features and turning them into records."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featmem.errors import InputError, UsageError
from featmem.labels import LabelLike, parse_label
from featmem.memory import id_sets
from featmem.memory.contents import Changes
from featmem.memory.id_sets import Ids
from featmem.memory.pseudonyms import automatic_split, normal_id
from featmem.memory.reading import split_number
from featmem.vault.log import Event

_EXPONENT_BITS = 0x7C00
_CHECKED_ROWS = 256


def write(
    changes: Changes,
    features: ArrayLike,
    labels: Sequence[LabelLike] | None,
    patients: Sequence[str] | None,
    split: str | Sequence[str],
) -> Ids:
    values = _checked_features(features, changes.about.recipe.shape)
    per_record = {"labels": labels, "patients": patients}
    for name, given in (per_record | ({} if isinstance(split, str) else {"split": split})).items():
        _check_length(name, given, len(values))
    if not len(values):
        return np.empty(0, np.int64)
    rows = values.reshape(len(values), -1).view(np.uint8)
    pictures = np.array([changes.pseudonyms.picture(row.data) for row in rows], np.uint64)
    pseudonyms = pictures if patients is None else _pseudonyms(changes, patients)
    _refuse_blocked(changes, pseudonyms)
    columns = {
        "labels": 0 if labels is None else _label_numbers(changes, labels),
        "split": _splits(split, pseudonyms),
        "patient": pseudonyms,
        "named": patients is not None,
        "picture": pictures,
    }
    ids = changes.append(values, columns)
    changes.commit(Event("write", {"stored": len(ids)}, id_sets.span(ids)))
    return ids


def all_finite(features: NDArray[np.float16]) -> bool:
    # By the exponent's bits, since numpy's own test for float16 is slower than the cipher.
    bits = features.view(np.uint16)
    parts = (bits[at : at + _CHECKED_ROWS] for at in range(0, len(bits), _CHECKED_ROWS))
    return all((part & 0x7FFF).max() < _EXPONENT_BITS for part in parts)


def _checked_features(features: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float16]:
    try:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(np.asarray(features), np.float16)
    except (TypeError, ValueError):
        raise InputError("Features must be an array of numbers, one row a record.") from None
    if values.shape[1:] != shape:
        raise InputError(
            f"These features have the shape {values.shape}, but this memory's recipe needs "
            f"(records, {', '.join(map(str, shape))}). Extract them with the memory's recipe."
        )
    if not all_finite(values):
        raise InputError(
            "A feature holds NaN, infinity or a value beyond 65,504. Remove or rescale it."
        )
    return values


def _check_length(name: str, given: Sized | None, count: int) -> None:
    if given is not None and (isinstance(given, str) or len(given) != count):
        raise UsageError(f"`{name}` needs one item for each of the {count} features.")


def _pseudonyms(changes: Changes, patients: Sequence[str]) -> NDArray[np.uint64]:
    known: dict[str, int] = {}
    for patient in set(patients):
        if not isinstance(patient, str | int | np.integer) or not normal_id(str(patient)):
            raise InputError("A patient id is empty, or not text. Give every record an id.")
        known[patient] = changes.pseudonyms.patient(changes.about.site, str(patient))
    return np.array([known[patient] for patient in patients], np.uint64)


def _refuse_blocked(changes: Changes, patients: NDArray[np.uint64]) -> None:
    blocked = set(changes.erasures.blocked)
    if blocked and not blocked.isdisjoint(map(changes.pseudonyms.blocked, set(patients.tolist()))):
        raise InputError(
            "One of these patients was erased and is blocked. Leave their records out, or lift "
            "the block with `ingest --unblock` if they have consented again."
        )


def _label_numbers(changes: Changes, labels: Sequence[LabelLike]) -> list[int]:
    def number(label: LabelLike) -> int:
        return changes.catalog.number(parse_label(label, multi_label=changes.about.multi_label))

    names = {label: number(label) for label in dict.fromkeys(filter(_is_name, labels))}
    return [names[label] if isinstance(label, str) else number(label) for label in labels]


def _is_name(label: Any) -> bool:
    return isinstance(label, str)


def _splits(split: str | Sequence[str], patients: NDArray[np.uint64]) -> Any:
    if isinstance(split, str):
        return automatic_split(patients) if split == "auto" else split_number(split)
    return [split_number(name) for name in split]
