"""One writer at a time, and readers that never wait but hold off the clean-up under them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from featmem.errors import BusyError, explained

_PATIENCE = 1.0
"""Seconds that a writer waits for another: enough for a commit of `listen`."""


class Locks:
    def __init__(self, memory: Path) -> None:
        self._memory = memory
        self._folder = memory / "locks"
        self._writers: dict[int, FileLock] = {}
        """By process, since filelock refuses a lock that was made before a fork."""

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the writer's lock. The thread that has it may take it again."""
        fresh = FileLock(self._folder / "writer", timeout=_PATIENCE)
        lock = self._writers.setdefault(os.getpid(), fresh)
        with explained(f"lock {self._memory}"):
            try:
                lock.acquire()
            except Timeout:
                raise BusyError(
                    f"Another featmem command is writing to {self._memory}. "
                    "Wait for it to finish, then try again."
                ) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A shared lock, made of one exclusive lock for each reader since Windows has no other."""
        path = self._folder / f"reader-{secrets.token_hex(8)}"
        lock = FileLock(path, thread_local=False)
        # On read-only storage there is no writer to hold off.
        with suppress(OSError):
            lock.acquire()
            while not path.exists():  # A writer took the fresh file for a dead reader's.
                lock.release()
                lock.acquire()
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):
                path.unlink()

    def has_readers(self) -> bool:
        for path in self._folder.glob("reader-*"):
            try:
                with FileLock(path, blocking=False), suppress(OSError):
                    path.unlink()
            except (Timeout, PermissionError):
                return True
        return False
