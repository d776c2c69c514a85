"""Time `featmem audit trace` and `audit report` on a large memory: whole processes, with medians.

    python examples/benchmark_audit.py --folder DIR

It makes a memory of generated features in DIR, about 4 GB for a million records, or uses the one
that an earlier run left there. Close other programs first.
"""

import os
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import scripts
from generated_records import class_centres, write_records
from scripts import FEATMEM, apart, median_seconds, peak_rss, run

import featmem

CLASSES = 8


def make_memory(path: Path, records: int) -> None:
    """Three episodes, of which the last is learned from every training record."""
    chance = np.random.default_rng(0)
    with featmem.init(path, site="Benchmark") as memory:
        centres = class_centres(memory, CLASSES, chance)
        for first, end in pairwise((0, records // 100, records // 10, records)):
            write_records(
                memory, range(first, end), range(CLASSES), centres, chance, prefix="patient"
            )
            featmem.update(memory, epochs=1)


def benchmark(folder: Path, records: int, repeats: int) -> None:
    memory, finished = folder / f"memory-{records}", folder / f"memory-{records}.finished"
    os.environ["FEATMEM_HOME"] = str(folder / "home")
    os.environ["FEATMEM_PASSPHRASE"] = "only generated data"  # Unlocking is part of every command.
    if not finished.exists():
        apart(make_memory, memory, records)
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
        print(f"audit {name:<16} {median_seconds(runs):7.2f} s   {peak_rss(runs)}", flush=True)


def main() -> None:
    parser = scripts.parser(__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the memory for the next run")
    parser.add_argument("--records", type=int, default=10**6)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        benchmark(folder, arguments.records, arguments.repeats)


if __name__ == "__main__":
    main()
