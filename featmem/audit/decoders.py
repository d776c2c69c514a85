"""Decoding features back into pictures: ridge regression for vectors, convolutions for maps."""

from collections.abc import Callable

import numpy as np

from featmem.audit import algebra
from featmem.audit.algebra import Features, Floats

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
"""For vectors, relative to the Gram matrix's mean eigenvalue."""


def decode(
    features: Features, pictures: Floats, device: str | None, progress: Callable[[float], None]
) -> Floats:
    """Learn from the first features, whose `pictures` are given, and rebuild those of the rest."""
    mean = pictures.mean(axis=0)
    if features.ndim == 2:
        rebuilt = _decode_vectors(features, pictures - mean)
    else:
        from featmem.audit.map_decoder import decode_maps

        rebuilt = decode_maps(features, pictures - mean, device, progress)
    return np.asarray((mean + rebuilt).clip(0, 1), np.float32)


def _decode_vectors(features: Features, pictures: Floats) -> Floats:
    known, targets = len(pictures), pictures.reshape(len(pictures), -1)
    products = np.zeros((len(features), known), np.float32)
    for slab in map(algebra.standardised, algebra.slabs(features)):
        slab -= slab[:known].mean(axis=0)
        products += slab @ slab[:known].T
    values, vectors = algebra.leading(products[:known], known)
    rotated = vectors.T @ targets
    energies = np.einsum("ij,ij->i", rotated, rotated)
    unexplained = max(float(np.vdot(targets, targets) - energies.sum()), 0)

    def expected_error(penalty: float) -> float:
        """Generalised cross-validation."""
        left = penalty / (values + penalty)
        return float((unexplained + left**2 @ energies) / (known - 1 - (1 - left).sum()) ** 2)

    scale = float(values.sum()) / known or 1.0
    penalty = min((scale * penalty for penalty in _PENALTIES), key=expected_error)
    rebuilt: Floats = (products[known:] @ vectors / (values + penalty)) @ rotated
    return rebuilt.reshape(-1, *pictures.shape[1:])
