"""Linkage: how often a record's nearest neighbour is another record of the same patient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featmem.audit import algebra
from featmem.audit.algebra import Features, Floats
from featmem.wording import percent

MOST_RECORDS = 4000
LEAST_PATIENTS = 5
WHITENED_COMPONENTS = 1024


@dataclass(frozen=True, kw_only=True)
class Linkage:
    linkage_top1: float | None = None
    """Of the records whose patient has another, the share whose nearest neighbour is theirs."""
    linkage_chance: float | None = None
    linkage_methods: dict[str, float] = field(default_factory=dict)
    """That share for plain, standardised and whitened cosine. `linkage_top1` is the largest."""
    linkage_records: int = 0
    """How many records the neighbour was sought among."""
    linkage_queries: int = 0
    linkage_meaning: str


def measure_linkage(features: Features, patients: NDArray[Any], *, out_of: int) -> Linkage:
    """`features` are a sample of `out_of` records, or all of them."""
    _, patient, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    if (linkable := int((sizes > 1).sum())) < LEAST_PATIENTS:
        return Linkage(
            linkage_meaning=f"Not measurable: it takes {LEAST_PATIENTS} patients with several "
            f"images each, and there are {linkable}."
        )
    queries = np.flatnonzero(sizes[patient] > 1)
    methods = {
        name: float((patient[_nearest(products)] == patient)[queries].mean())
        for name, products in _products(features)
    }
    top1 = max(methods.values())
    chance = float((sizes[patient[queries]] - 1).mean() / (len(patients) - 1))
    among = f"{len(patients):,} records"
    if len(patients) < out_of:
        among = f"a sample of {len(patients):,} of the {out_of:,} records"
    return Linkage(
        linkage_top1=top1,
        linkage_chance=chance,
        linkage_methods=methods,
        linkage_records=len(patients),
        linkage_queries=len(queries),
        linkage_meaning=f"Given one record, a key holder finds another of the same patient among "
        f"{among} in {percent(top1)} of {len(queries):,} tries, where guessing finds "
        f"{percent(chance)}; this is a lower bound on the risk.",
    )


def _products(features: Features) -> Iterator[tuple[str, Floats]]:
    """For each method, the products of every record with every other."""
    count = len(features)
    plain, standard = np.zeros((2, count, count), np.float32)
    for slab in algebra.slabs(features):
        plain += slab @ slab.T
        scaled = algebra.standardised(slab)
        standard += scaled @ scaled.T
    if scaled.shape[1] == math.prod(features.shape[1:]) < count:
        components = algebra.principal(scaled, WHITENED_COMPONENTS)
    else:
        components = algebra.coordinates(standard, WHITENED_COMPONENTS)
    # Dividing by the root of the deviation links more than dividing by the deviation itself.
    components /= np.sqrt(components.std(axis=0))
    yield from (("plain", plain), ("standardised", standard))
    yield "whitened", components @ components.T


def _nearest(products: Floats) -> NDArray[np.intp]:
    """By cosine. A row's own length does not change which of its cosines is largest."""
    products /= np.sqrt(products.diagonal()) + 1e-12
    np.fill_diagonal(products, -np.inf)
    return products.argmax(axis=1)  # type: ignore[no-any-return]
