"""`preview`: what the backbone would see, as PNG files."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featmem.errors import UsageError
from featmem.imaging.picture import Picture
from featmem.memory.memory import PathLike
from featmem.recipe import check_window
from featmem.vault.disk import explained
from featmem.workflows.frames import Frame, FrameChoice, Names, Paths, Problem, gather, read_frames
from featmem.workflows.progress import Progress, silent

_SIZES = range(1, 4097)


@dataclass(frozen=True)
class PreviewResult:
    written: int
    skipped: int
    failed: int
    skip_reasons: dict[str, int]
    failures: list[Problem]


def preview(
    paths: Paths,
    out: PathLike,
    *,
    full_size: bool = False,
    size: int = 224,
    window: tuple[float, float] | None = None,
    frames: str | int = "middle",
    modality: Names = None,
    view: Names = None,
    progress: Progress = silent,
) -> PreviewResult:
    """Write each picture below `paths` to `out`, under its own path with `.png` appended."""
    if size not in _SIZES:
        raise UsageError(f"--size must be from {_SIZES[0]} to {_SIZES[-1]} pixels.")
    check_window(window)
    choice, folder = FrameChoice(str(frames), modality, view), Path(out).resolve()
    # An earlier run's previews are not read again, and no source is ever overwritten.
    sources = [s for s in gather(paths) if not _is_inside(s.name, s.relative, folder)]
    taken = {Path(source.name).resolve() for source in sources}

    def render(picture: Picture) -> NDArray[np.uint8]:
        if full_size:
            return picture.full_size()
        return np.rint(picture.resized(size) * 255).clip(0, 255).astype(np.uint8)

    written, problems = 0, []
    with closing(read_frames(sources, choice, window, render)) as items:
        for done, item in items:
            if isinstance(item, Problem):
                problems.append(item)
            else:
                _save(item, _free_name(folder, item, choice, taken))
                written += 1
            progress("Writing previews", done)
    reasons = Counter(problem.reason for problem in problems if problem.outcome == "skipped")
    failures = [problem for problem in problems if problem.outcome == "failed"]
    return PreviewResult(written, reasons.total(), len(failures), dict(reasons), failures)


def _is_inside(name: str, relative: PurePosixPath, out: Path) -> bool:
    """Whether a file lies in `out`, and `out` is a folder below its PATH."""
    return out in Path(name).resolve().parents[: len(relative.parts) - 1]


def _free_name(folder: Path, frame: Frame, choice: FrameChoice, taken: set[Path]) -> Path:
    # An archive's member can be called anything, but its preview stays inside `folder`.
    parts = [part for part in frame.source.relative.parts if part not in ("/", "..")]
    base = folder.joinpath(*(part.replace("\\", "_").replace(":", "_") for part in parts))
    several = frame.header.frames > 1 and choice.frames not in ("first", "middle", "1")
    stem = f"{base}.frame{frame.number + 1}" if several else str(base)
    path, copy = Path(f"{stem}.png"), 1
    while path in taken:
        copy += 1
        path = Path(f"{stem}.{copy}.png")
    taken.add(path)
    return path


def _save(frame: Frame, path: Path) -> None:
    assert frame.pixels is not None
    pixels = frame.pixels[:, :, 0] if frame.pixels.shape[2] == 1 else frame.pixels
    with explained(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, compress_level=1)
