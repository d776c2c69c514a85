"""Watching the file-system calls below one folder: to fail them, or to see what a crash leaves."""

import errno
import io
import os
import shutil
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

_CALLS = ("open", "write", "fsync", "replace", "unlink", "mkdir", "stat", "scandir", "listdir")


@contextmanager
def watching(root, before, after=lambda call, path, arguments, result: None):
    """Report each call on a path or descriptor below `root`, one thread at a time."""
    opened, lock = {}, threading.RLock()

    def watched(call, real):
        def wrapper(target=".", *arguments, **options):
            if call == "read" and isinstance(target, int):
                return real(target, *arguments, **options)
            path = opened.get(target) if isinstance(target, int) else os.fspath(target)
            if path is None or not f"{path}{os.sep}".startswith(f"{root}{os.sep}"):
                return real(target, *arguments, **options)
            with lock:
                before(call, path, arguments)
                result = real(target, *arguments, **options)
                if call == "open":
                    opened[result] = path
                after(call, path, arguments, result)
                return result

        return wrapper

    def close(descriptor, real=os.close):
        opened.pop(descriptor, None)
        real(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        for call in _CALLS:
            patch.setattr(os, call, watched(call, getattr(os, call)))
        patch.setattr(io, "open", watched("read", io.open))
        patch.setattr(os, "close", close)
        yield


def takes_space(call, arguments):
    creates = call == "open" and arguments[0] & os.O_CREAT
    return bool(creates) or call in ("write", "fsync", "mkdir", "replace")


@dataclass
class Failure:
    """Fails call number `at`. With ENOSPC, every later call that needs space fails too."""

    code: int
    at: int
    calls: int = 0

    def __call__(self, call, path, arguments):
        full = self.code == errno.ENOSPC
        if not full or takes_space(call, arguments):
            self.calls += 1
            if self.calls == self.at or (full and self.calls > self.at):
                raise OSError(self.code, os.strerror(self.code), path)


@dataclass
class _File:
    data: bytes = b""
    synced: bytes = b""


@dataclass
class _Folder:
    synced: dict = field(default_factory=dict)
    changes: list = field(default_factory=list)
    """Each maps names to their new node, or to None, and is atomic."""

    def entries(self, survives=lambda: True):
        entries = dict(self.synced)
        for change in self.changes:
            if survives():
                entries |= change
        return {name: node for name, node in entries.items() if node}


class Disk:
    """What POSIX promises: data lasts once its file is synced, and a name once its folder is."""

    def __init__(self, root):
        self._root = root
        self._top = self._load(root)

    def _load(self, path):
        if path.is_dir():
            return _Folder({p.name: self._load(p) for p in path.iterdir() if not _is_lock(p)})
        return _File(*[path.read_bytes()] * 2)

    def _find(self, path):
        node = self._top
        for name in path.relative_to(self._root).parts:
            node = node.entries().get(name)
        return node

    def apply(self, call, path, arguments, result):
        path = Path(path)
        if _is_lock(path) or not (takes_space(call, arguments) or call == "unlink"):
            return
        node = self._find(path)
        if call == "write":
            node.data += bytes(arguments[0][:result])
        elif call == "fsync" and isinstance(node, _File):
            node.synced = node.data
        elif call == "fsync":
            node.synced, node.changes = node.entries(), []
        elif call == "open" and node:
            node.data = b"" if arguments[0] & os.O_TRUNC else node.data
        else:
            change = {path.name: {"open": _File(), "mkdir": _Folder()}.get(call)}
            if call == "replace":
                assert Path(arguments[0]).parent == path.parent
                change[Path(arguments[0]).name] = node
            self._find(path.parent).changes.append(change)

    def image(self, survives):
        """Path to contents, None for a folder. `survives` decides on each thing not yet synced."""

        def walk(prefix, folder):
            for name, node in folder.entries(survives).items():
                if isinstance(node, _Folder):
                    yield prefix + name, None
                    yield from walk(f"{prefix}{name}/", node)
                else:
                    torn = node.data[: len(node.data) // 2] if survives() else node.synced
                    whole = node.data == node.synced or survives()
                    yield prefix + name, node.data if whole else torn

        return dict(walk("", self._top))


def _is_lock(path):
    return "locks" in (path.name, path.parent.name) or path.suffix == ".lock"


def image_of(root):
    return Disk(root).image(lambda: True)


def put_back(image, root):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for name, data in image.items():
        if data is None:
            (root / name).mkdir()
        else:
            (root / name).write_bytes(data)


def crashes(root, operation, chance):
    """Run `operation` once. For each kind of crash, the disk before each call and at the end.

    Calls that only read are left out: a crash there leaves what one at the next call does.
    """
    disk = Disk(root)
    kinds = {
        "process death": lambda: True,
        "all unsynced lost": lambda: False,
        "some unsynced lost": lambda: chance.random() < 0.5,
    }
    images = {kind: [] for kind in kinds}

    def capture():
        for kind, survives in kinds.items():
            images[kind].append(disk.image(survives))

    def before(call, path, arguments):
        if takes_space(call, arguments) or call == "unlink":
            capture()

    with watching(root, before, disk.apply):
        operation()
    capture()
    assert images["process death"][-1] == image_of(root), "A call went unwatched."
    return images
