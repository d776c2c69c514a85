"""Lists in messages."""

from collections.abc import Iterable, Sequence


def first_few(items: Sequence[object], most: int = 5) -> str:
    more = len(items) - most
    return ", ".join(map(str, items[:most])) + (f" and {more:,} more" if more > 0 else "")


def quoted(names: Iterable[str]) -> str:
    return first_few([repr(name[:60]) for name in names if name], most=30)
