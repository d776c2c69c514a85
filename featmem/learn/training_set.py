"""The records of an episode and the samples replayed from its statistics, as batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featmem.errors import InputError
from featmem.learn.chance import Chance, lottery
from featmem.learn.episode import UNKNOWN, Episode
from featmem.learn.layers import Scaler
from featmem.learn.reader import Reader, groups_of, rows_by_group
from featmem.learn.settings import Settings
from featmem.learn.summary import Gaussian, read_summaries

HELD_SHARE = 1 / 8
MAX_HELD = 2000
MAX_REPLAY = 10_000
"""Replayed samples in an epoch, or three for each record if that is more."""
REPLAY_CHUNK = 2048
SAMPLE_ROWS = 6000
REPLAYED = -1
"""The row of a sample that was drawn from statistics."""
_HOLD_OUT = 1


@dataclass(frozen=True)
class Batch:
    features: Tensor
    targets: Tensor
    new: Tensor
    rows: Tensor
    """Rows of the episode, or `REPLAYED`."""


@dataclass(frozen=True)
class Diet:
    """What one pass consists of."""

    repeats: NDArray[np.intp]
    """How often each record comes up."""
    replay: float
    """The share of an epoch's replayed samples that comes with them."""


@dataclass(frozen=True)
class Sample:
    """Vectors that stand for the whole memory, with every class among them."""

    vectors: Tensor
    groups: NDArray[np.intp]
    rows: NDArray[np.intp]


@dataclass(frozen=True)
class _Source:
    gaussian: Gaussian
    group: int
    target: int | list[int]


class TrainingSet:
    def __init__(
        self, episode: Episode, settings: Settings, device: torch.device, *, maps: bool = False
    ) -> None:
        """With `maps`, batches hold whole maps, and nothing is replayed: statistics are vectors."""
        self.episode, self.device, self.maps = episode, device, maps
        self.classes, self.multi_label = episode.classes, episode.multi_label
        self.chance = Chance(settings.seed)
        self.reader = Reader(episode, maps=maps)
        self.groups = groups_of(episode)

        sources = [] if "statistics" in settings.without else _sources(episode)
        if not len(self.groups) and (maps or not sources):
            raise InputError("No labelled training record has a feature. Ingest some first.")
        self.sample = self._draw_sample(sources)
        self.scaler = Scaler.fit(self.sample.vectors)

        self._sources = [] if maps else sources
        dropped = np.array([source.gaussian.records for source in self._sources], np.float64)
        most = max(MAX_REPLAY, 3 * len(self.groups))
        self._replays = dropped * min(1, most / max(1, dropped.sum()))
        replayed = np.array([source.target for source in self._sources], episode.targets.dtype)
        self.targets = np.concatenate(
            [episode.targets, replayed.reshape(len(replayed), *episode.targets.shape[1:])]
        )
        """Of each record, then of each source of replayed samples."""
        if self.multi_label:
            # Positives alone would teach that everything is positive. Until a finding has a
            # negative, the rest of the memory stands in as its background.
            lacking = ~(self.targets == 0).any(axis=0) & (self.targets == 1).any(axis=0)
            self.targets[(self.targets == UNKNOWN) & lacking] = 0
        self.held = self._hold_out()
        """The records of the patients on whom probabilities are calibrated."""
        self.repeats = np.ones(len(self.groups), np.intp)
        """How often each record comes up in an epoch."""

    def size(self, diet: Diet) -> int:
        return int(diet.repeats.sum() + diet.replay * self._replays.sum())

    @property
    def everything(self) -> Diet:
        return Diet(self.repeats, 1.0)

    @property
    def learning_part(self) -> Diet:
        return Diet(self.repeats * ~self.held, 1 - self.held_part.replay)

    @property
    def held_part(self) -> Diet:
        return Diet(self.held.astype(np.intp), float(self.held.sum() / max(1, len(self.held))))

    def counts(self) -> Tensor:
        """An epoch's samples: (classes,), or (findings, 2) of negatives and positives."""
        times = np.concatenate([self.repeats, self._replays])
        if self.multi_label:
            counts = np.array([[times[c == 0].sum(), times[c == 1].sum()] for c in self.targets.T])
        else:
            counts = np.bincount(self.targets, times, len(self.classes))
        return torch.tensor(counts, dtype=torch.float32, device=self.device)

    def batches(self, diet: Diet, size: int) -> Iterator[Batch]:
        """One shuffled pass, in batches of about `size`."""
        rng, records = self.chance.numpy, len(self.groups)
        draws = np.floor(diet.replay * self._replays + rng.random(len(self._replays)))
        sources = rng.permutation(np.repeat(np.arange(len(draws)), draws.astype(np.intp)))
        shares = np.array_split(sources + records, len(self.reader.blocks))
        for index in rng.permutation(len(shares)):
            rows = self.reader.blocks[index]
            items = np.concatenate([np.repeat(rows, diet.repeats[rows]), shares[index]])
            if len(items):
                yield from self._block_batches(index, rng.permutation(items), size)

    def _block_batches(self, index: int, items: NDArray[np.intp], size: int) -> Iterator[Batch]:
        block, rows = self.reader.block(index), self.reader.blocks[index]
        batches = np.array_split(items, math.ceil(len(items) / size))
        step = max(1, REPLAY_CHUNK // size)
        for start in range(0, len(batches), step):
            replays = self._replay(batches[start : start + step])
            for batch, drawn in zip(batches[start : start + step], replays, strict=True):
                real = batch < len(self.groups)
                features = block.index_select(0, torch.from_numpy(batch[real] - rows[:1]))
                if len(drawn):
                    features = torch.cat([features.float(), drawn])
                order = np.concatenate([batch[real], batch[~real]])
                new = np.pad(self.episode.new[batch[real]], (0, len(drawn)))
                yield Batch(
                    features.to(self.device).float(),
                    self._on_device(self.targets[order]).long(),
                    self._on_device(new),
                    self._on_device(np.where(order < len(self.groups), order, REPLAYED)),
                )

    def _replay(self, batches: list[NDArray[np.intp]]) -> list[Tensor]:
        """Each batch's replayed samples. Drawing for many batches at once is far quicker."""
        wanted = [batch[batch >= len(self.groups)] - len(self.groups) for batch in batches]
        sources = np.concatenate(wanted)
        drawn = torch.empty(len(sources), self.reader.values)
        places = rows_by_group(sources, len(self._sources))
        for source, rows in zip(self._sources, places, strict=False):
            if len(rows):
                drawn[rows] = source.gaussian.draw(len(rows), self.chance)
        return list(torch.split(drawn, [len(part) for part in wanted]))

    def _on_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _hold_out(self) -> NDArray[np.bool_]:
        patients = self.episode.patients
        held = lottery(patients, _HOLD_OUT) < min(HELD_SHARE, MAX_HELD / max(1, len(patients)))
        totals = np.bincount(self.groups)
        starved = 3 * np.bincount(self.groups, held) > totals
        return held & ~np.isin(patients, patients[held & starved[self.groups]])

    def _draw_sample(self, sources: list[_Source]) -> Sample:
        count = len(self.classes) + 1
        seen = len(self.groups) + sum(source.gaussian.records for source in sources)
        share, least = min(1, SAMPLE_ROWS / seen), max(2, SAMPLE_ROWS // (4 * count))
        members = rows_by_group(self.groups, count)
        rows = np.sort(np.concatenate([m[: max(least, int(share * len(m)))] for m in members]))
        draws = [math.ceil(share * source.gaussian.records) for source in sources]
        drawn = [s.gaussian.draw(n, self.chance) for s, n in zip(sources, draws, strict=True)]
        groups = np.repeat(np.array([source.group for source in sources], np.intp), draws)
        return Sample(
            torch.cat([self.reader.vectors(rows), *drawn]),
            np.concatenate([self.groups[rows], groups]),
            np.pad(rows, (0, len(groups)), constant_values=REPLAYED),
        )


def _sources(episode: Episode) -> list[_Source]:
    place = {name: index for index, name in enumerate(episode.classes)}
    return [
        _Source(
            summary.gaussian,
            place.get(name, len(place)),
            summary.findings(episode.classes) if episode.multi_label else place[name],
        )
        for (name, _), summary in read_summaries(episode).items()
        if summary.gaussian
    ]
