"""What the reproduction scripts share: a pool of features, a run over episodes, and a plot."""

import argparse
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import featmem

Options = Mapping[str, Any]
BOUND_STYLES = {"naive": ":", "cumulative": "--"}


@dataclass(frozen=True)
class Records:
    features: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    test: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def of(self, classes: Iterable[str]) -> Self:
        return self[np.isin(self.labels, list(classes))]

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def parser(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the data set's folder")
    parser.add_argument("--cache", type=Path, default=Path("featmem-pools"), help="for features")
    parser.add_argument("--plots", type=Path, default=Path(), help="the folder for the plot")
    return parser


def pool(cache: Path, name: str, recipe: Options, ingests: Iterable[Options]) -> Records:
    """The labelled records of a data set, which is ingested once into a memory under `cache`."""
    parts = [name, *(str(value) for value in recipe.values() if value not in (None, "stats"))]
    path, home = cache / "-".join(parts).replace("/", "-"), cache / "home"
    done = path.with_name(f"{path.name}.done")
    if not path.exists():
        featmem.init(path, site="pool", no_passphrase=True, home=home, **recipe).close()
    with featmem.open(path, home=home) as memory:
        if not done.exists():
            for options in ingests:
                if failures := featmem.ingest(memory, **options).failures:
                    raise SystemExit(f"{len(failures)} images failed. The first: {failures[0]}")
            done.touch()
        records = Records.join(
            Records(
                batch.features,
                np.array([label or "" for label in batch.labels]),
                batch.patients.astype(str),
                np.array(batch.splits) == "test",
            )
            for batch in memory.read()
        )
    return records[records.labels != ""]


@contextmanager
def fresh_memory(recipe: Options) -> Iterator[featmem.Memory]:
    with tempfile.TemporaryDirectory() as folder:
        path, home = Path(folder, "memory"), Path(folder, "home")
        with featmem.init(path, site="run", no_passphrase=True, home=home, **recipe) as memory:
            yield memory


def teach(memory: featmem.Memory, episode: Records, settings: Options) -> featmem.Scores:
    """Learn one episode. Returns the scores on all test records so far."""
    memory.write(
        episode.features,
        labels=episode.labels.tolist(),
        patients=episode.patients.tolist(),
        split=np.where(episode.test, "test", "train").tolist(),
    )
    return featmem.update(memory, **settings).scores


def run(
    recipe: Options, episodes: Iterable[Records], settings: Options
) -> tuple[list[featmem.Scores], featmem.Evaluation]:
    """Learn the episodes in a fresh memory. Returns each step's scores and the last evaluation."""
    with fresh_memory(recipe) as memory:
        steps = [teach(memory, episode, settings) for episode in episodes]
        return steps, featmem.evaluate(memory)


def cumulative(recipe: Options, episodes: Sequence[Records], **settings: int) -> featmem.Scores:
    """The upper bound: the default learner from scratch, on all these episodes at once."""
    with fresh_memory(recipe) as memory:
        return teach(memory, Records.join(episodes), settings)


def report(name: str, **runs: Iterable[float]) -> None:
    """Print each rate's mean over the runs in percent and, for several runs, its deviation."""
    cells = []
    for measure, rates in runs.items():
        percent = 100 * np.array(list(rates))
        spread = f" ±{percent.std(ddof=1):.1f}" if len(percent) > 1 else ""
        cells.append(f"{measure} {percent.mean():.2f}{spread}")
    print(f"{name:<36}", "   ".join(cells), flush=True)


def plot(path: Path, x: str, y: str, curves: Mapping[str, Mapping[int, float]]) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.add_subplot(title=path.stem, xlabel=x, ylabel=f"{y} (%)")
    for name, curve in curves.items():
        style = BOUND_STYLES.get(name.split()[0], "-")
        marker = "." if len(curve) < 10 else None
        percent = [100 * rate for rate in curve.values()]
        axes.plot(list(curve), percent, linestyle=style, marker=marker, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
