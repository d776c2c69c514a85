"""Time `featmem ingest` against the plain script: whole processes, interleaved, with medians.

    python examples/benchmark_ingest.py IMAGES --repeats 3

IMAGES holds single-frame images. Close other programs first. Needs featmem[examples].
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

FEATMEM = Path(sysconfig.get_path("scripts")) / "featmem"
PLAIN_SCRIPT = Path(__file__).with_name("plain_script.py")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int | None
    """Of the largest single process. Windows does not report it."""
    output: str


def run(*command: str | Path) -> Run:
    with tempfile.TemporaryFile() as messages:
        start, peak = time.perf_counter(), None
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages) as process:
            output = process.stdout.read().decode()
            if sys.platform != "win32":
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
                peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = time.perf_counter() - start
        if process.returncode:
            messages.seek(0)
            sys.exit(f"{command[1]} failed:\n{messages.read().decode(errors='replace')}{output}")
    return Run(seconds, peak, output)


def report(name: str, runs: list[Run], images: int) -> float:
    seconds = statistics.median(run.seconds for run in runs)
    peak = max(run.peak_bytes or 0 for run in runs)
    memory = f"peak RSS {peak / 1e9:.2f} GB" if peak else "peak RSS unknown"
    print(f"{name:<15} {seconds:8.1f} s {images / seconds:8.1f} images/s   {memory}")
    return seconds


def report_agreement(images: Path, plain_file: Path, memory_folder: Path) -> None:
    # Imported after the timing, because a child's peak RSS starts from its parent's.
    import h5py
    import numpy as np

    import featmem
    from featmem.imaging.sources import find_sources

    with h5py.File(plain_file) as file:
        rows = {Path(path): row for row, path in enumerate(file["paths"].asstr())}
        plain = file["features"][:].astype(np.float64)
    with featmem.open(memory_folder) as memory:
        stored = np.concatenate([batch.features for batch in memory.read()]).astype(np.float64)
    paths = [Path(source.name) for source in find_sources([images])]
    in_order = [rows[path] for path in paths if path in rows]
    # Equal pictures have equal features, and featmem stores the first of them.
    _, firsts = np.unique(plain[in_order], axis=0, return_index=True)
    plain = plain[in_order][np.sort(firsts)]
    if len(plain) != len(stored):
        sys.exit(f"Cannot pair {len(plain)} distinct images with {len(stored)} records.")
    norms = np.linalg.norm(plain, axis=1) * np.linalg.norm(stored, axis=1)
    cosines = (plain * stored).sum(axis=1) / norms
    print(f"cosine per image: lowest {cosines.min():.5f}, median {np.median(cosines):.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time featmem ingest against the plain script.")
    parser.add_argument("images", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.images.is_dir() or arguments.repeats < 1:
        parser.error("give a folder of images, and at least one repeat")
    images = arguments.images.resolve()

    plain_runs, featmem_runs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEATMEM_HOME"] = str(Path(scratch) / "home")
        plain_file = Path(scratch) / "plain.h5"
        for repeat in range(1, arguments.repeats + 1):
            memory = Path(scratch) / f"memory-{repeat}"
            # Untimed. It also downloads the weights that both sides use.
            run(FEATMEM, "init", "--site", "bench", "--no-passphrase", "--memory", memory)
            plain_runs.append(plain := run(sys.executable, PLAIN_SCRIPT, images, plain_file))
            ingest = run(FEATMEM, "ingest", images, "--memory", memory, "--device", "cpu", "--json")
            featmem_runs.append(ingest)
            print(f"run {repeat}: plain {plain.seconds:.1f} s, featmem {ingest.seconds:.1f} s")

        summary = json.loads(featmem_runs[-1].output)
        count = summary["stored"] + summary["duplicate"]
        print(f"{count} images ({summary['duplicate']} duplicates), median of {arguments.repeats}")
        plain_seconds = report("plain script", plain_runs, count)
        featmem_seconds = report("featmem ingest", featmem_runs, count)
        print(f"ratio: {plain_seconds / featmem_seconds:.2f}")
        report_agreement(images, plain_file, memory)


if __name__ == "__main__":
    main()
