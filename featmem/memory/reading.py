"""READ: choosing records, and streaming them in batches."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featmem.errors import InputError, UsageError
from featmem.labels import Label, plain_label
from featmem.memory.arrays import Rows
from featmem.memory.contents import Contents
from featmem.memory.records import SPLITS
from featmem.memory.selection import select_site


@dataclass(frozen=True, repr=False)
class Batch:
    """Some records, in the order in which they were stored."""

    ids: NDArray[np.int64]
    features: NDArray[np.float16]
    labels: list[Label]
    """A class name or None; with several findings an image, {finding: whether it is present}."""
    splits: list[str]
    patients: NDArray[np.uint64]
    """Pseudonyms, equal for the records of one patient."""
    sites: list[str]
    episodes: NDArray[np.uint32]
    """0 for a record that no update has taken in yet."""

    def __len__(self) -> int:
        return len(self.ids)


def split_number(split: str) -> int:
    if split not in SPLITS:
        raise UsageError(f"There is no split {split!r}. Choose train or test.")
    return SPLITS.index(split)


def choose_rows(
    contents: Contents,
    split: str | None,
    classes: str | Collection[str] | None,
    site: str | None,
    episode: int | None,
) -> Rows:
    records, catalog = contents.records, contents.catalog
    chosen = records.stored
    if split is not None:
        chosen &= records["split"] == split_number(split)
    if classes is not None:
        names = []
        for name in [classes] if isinstance(classes, str) else classes:
            if (known := catalog.known_spelling(name)) is None:
                raise InputError(f"The memory has no class {name!r}. `status` lists its classes.")
            names.append(known)
        chosen &= np.isin(records["labels"], catalog.numbers_with(names))
    if episode is not None:
        chosen &= records["episode"] == episode
    rows = np.flatnonzero(chosen)
    return rows if site is None else np.intersect1d(rows, select_site(contents, site).rows)


class _Names:
    """Lookup tables from a column's numbers to what a caller sees."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.splits = np.array(SPLITS, object)
        self.sites = np.array(contents.catalog.sites, object)

    @cached_property
    def labels(self) -> NDArray[Any]:
        multi_label = self._contents.about.multi_label
        sets = self._contents.catalog.sets
        return np.array([plain_label(labels, multi_label=multi_label) for labels in sets], object)


def batches(contents: Contents, rows: Rows, size: int) -> Iterator[Batch]:
    records, names = contents.records, _Names(contents)
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        batch = Batch(
            ids=records.take("id", part),
            features=records.features(part),
            labels=names.labels[records.take("labels", part)].tolist(),
            splits=names.splits[records.take("split", part)].tolist(),
            patients=records.take("patient", part),
            sites=names.sites[records.take("site", part)].tolist(),
            episodes=records.take("episode", part),
        )
        contents.snapshot.check_not_superseded()
        yield batch
