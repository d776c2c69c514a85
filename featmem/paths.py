"""Paths as users give them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With a leading `~` expanded. `Path.expanduser` raises at a name such as `~$sheet.xlsx`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
