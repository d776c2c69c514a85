"""Reconstruction: whether a picture rebuilt from its feature can be told from other pictures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featmem.audit import algebra, sampling
from featmem.audit.algebra import Features, Floats
from featmem.audit.decoders import decode
from featmem.imaging.picture import LUMA, Picture

SIDE = 112
MATCHED = 200
"""The match rate falls as this number grows, so it is fixed."""
LEAST_TRAINING = 100
MOST_PICTURES = 2000
SHOWN = 8

_MOST_OF_ONE_PATIENT = 20
_LOCAL_MEAN = 9
_SSIM_WINDOW = 7
_LUMA = np.array(LUMA, np.float32)

Pairs = list[tuple[Floats, Floats]]
"""Originals with their reconstructions."""


@dataclass(frozen=True, kw_only=True)
class Reconstruction:
    reconstruction_match: float | None = None
    """The share of rebuilt pictures that resemble their own original more than any other."""
    reconstruction_chance: float | None = None
    reconstruction_ssim: float | None = None
    mean_picture_ssim: float | None = None
    """What answering every feature with the mean picture scores."""
    reconstruction_pictures: int = 0
    """How many pictures were rebuilt and matched against."""
    reconstruction_training: int = 0
    reconstruction_meaning: str


NO_IMAGES = Reconstruction(
    reconstruction_meaning="Not measured: it takes the original images, given with --images."
)
NO_RECORDS = Reconstruction(
    reconstruction_meaning="Not measurable: none of these images has a feature in the memory."
)


def thumbnail(picture: Picture) -> Floats:
    brightness = picture.resized(SIDE)
    return brightness @ _LUMA if brightness.shape[2] == 3 else brightness[..., 0]


def measure_reconstruction(
    features: Features,
    pictures: Floats,
    patients: NDArray[Any],
    device: str | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[Reconstruction, Pairs]:
    """The pairs are the first few that were rebuilt, not the best."""
    held = sampling.by_patient(patients, _MOST_OF_ONE_PATIENT)[:MATCHED]
    training = np.flatnonzero(~np.isin(patients, patients[held]))
    if len(held) < MATCHED or len(training) < LEAST_TRAINING:
        meaning = (
            f"Not measurable: it takes {MATCHED} pictures to rebuild and {LEAST_TRAINING} of other "
            f"patients to learn from, and there are {len(held)} and {len(training)}."
        )
        return Reconstruction(reconstruction_meaning=meaning), []
    originals, mean = pictures[held], pictures[training].mean(axis=0)
    rebuilt = decode(features[np.r_[training, held]], pictures[training], device, progress)
    correlations = _detail(rebuilt - mean) @ _detail(originals - mean).T
    match = float((correlations.argmax(axis=1) == np.arange(MATCHED)).mean())
    result = Reconstruction(
        reconstruction_match=match,
        reconstruction_chance=1 / MATCHED,
        reconstruction_ssim=ssim(rebuilt, originals),
        mean_picture_ssim=ssim(mean[None], originals),
        reconstruction_pictures=MATCHED,
        reconstruction_training=len(training),
        reconstruction_meaning=f"With {len(training):,} pictures of other patients to learn from, "
        f"a key holder rebuilds {match:.1%} of {MATCHED} pictures well enough to pick their "
        f"original out of the {MATCHED}, where guessing picks {1 / MATCHED:.1%}; this is a lower "
        "bound on the risk.",
    )
    shown = np.sort(np.unique(patients[held], return_index=True)[1])[:SHOWN]
    return result, list(zip(originals[shown], rebuilt[shown], strict=True))


def ssim(first: Floats, second: Floats) -> float:
    """The mean structural similarity (Wang et al., 2004) of pictures whose range is 0 to 1."""
    x, y, xx, yy, xy = (
        _window_means(values, _SSIM_WINDOW)
        for values in (first, second, first * first, second * second, first * second)
    )
    brightness = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    structure = (2 * (xy - x * y) + 0.03**2) / (xx - x * x + yy - y * y + 0.03**2)
    return float((brightness * structure).mean())


def _detail(pictures: Floats) -> Floats:
    """Unit vectors of what a local mean leaves: brightness and build alone identify no one."""
    margin = _LOCAL_MEAN // 2
    padded = np.pad(pictures, ((0, 0), (margin, margin), (margin, margin)), mode="edge")
    detail = pictures - _window_means(padded, _LOCAL_MEAN)
    return algebra.unit_rows(detail - detail.mean(axis=(1, 2), keepdims=True))


def _window_means(pictures: Floats, side: int) -> Floats:
    rows, columns = (length - side + 1 for length in pictures.shape[1:])
    down = reduce(np.add, (pictures[:, shift : shift + rows] for shift in range(side)))
    across = reduce(np.add, (down[:, :, shift : shift + columns] for shift in range(side)))
    return np.asarray(across / side**2, np.float32)
