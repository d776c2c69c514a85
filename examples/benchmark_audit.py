"""Time `featmem audit trace` and `audit report` on a large memory: whole processes, with medians.

    python examples/benchmark_audit.py --folder DIR

It makes a memory of generated features in DIR, about 4 GB for a million records, or uses the one
that an earlier run left there. Close other programs first.
"""

import argparse
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

from benchmark_ingest import FEATMEM, run

CLASSES = 8
RECORDS_PER_PATIENT = 4
RECORDS_PER_COMMIT = 4000


def make_memory(path: Path, records: int) -> None:
    """Three episodes, of which the last is learned from every training record."""
    import numpy as np

    import featmem

    chance = np.random.default_rng(0)
    with featmem.init(path, site="Benchmark") as memory:
        (width,) = memory.recipe.shape
        centres = 0.05 * chance.random((CLASSES, width), np.float32)
        episodes = (0, records // 100, records // 10, records)
        for first, end in pairwise(episodes):
            for start in range(first, end, RECORDS_PER_COMMIT):
                patients = np.arange(start, min(start + RECORDS_PER_COMMIT, end))
                patients //= RECORDS_PER_PATIENT
                labels = patients % CLASSES
                memory.write(
                    centres[labels] + chance.random((len(labels), width), np.float32),
                    labels=[f"class {label}" for label in labels],
                    patients=[f"patient-{patient}" for patient in patients],
                )
            featmem.update(memory, epochs=1)


def benchmark(folder: Path, records: int, repeats: int) -> None:
    memory, finished = folder / f"memory-{records}", folder / f"memory-{records}.finished"
    os.environ["FEATMEM_HOME"] = str(folder / "home")
    os.environ["FEATMEM_PASSPHRASE"] = "only generated data"  # Unlocking is part of every command.
    if not finished.exists():
        # In a process of its own, because a child's peak RSS starts from its parent's.
        with ProcessPoolExecutor(1, get_context("spawn")) as maker:
            maker.submit(make_memory, memory, records).result()
        finished.touch()
    commands = {
        "trace --patient": ["trace", "--patient", "patient-1"],
        "trace --record": ["trace", "--record", str(records // 2)],
        "trace --model": ["trace", "--model", "3"],
        "log": ["log"],
        "report": ["report", "--out", folder / "report.html"],
    }
    print(f"{records:,} records, medians of {repeats}")
    for name, arguments in commands.items():
        runs = [run(FEATMEM, "audit", *arguments, "--memory", memory) for _ in range(repeats)]
        seconds = statistics.median(one.seconds for one in runs)
        peak = max(one.peak_bytes or 0 for one in runs)
        print(f"audit {name:<16} {seconds:7.2f} s   peak RSS {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="keeps the memory for the next run")
    parser.add_argument("--records", type=int, default=10**6)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        benchmark(folder, arguments.records, arguments.repeats)


if __name__ == "__main__":
    main()
