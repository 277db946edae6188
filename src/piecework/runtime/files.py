"""Atomic file writes: a crash leaves either the old contents or the new."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, data: bytes | str, mode: int = 0o600) -> None:
    """Replace `path` with `data`, which is on disk by the time of return."""
    with _temporary_file(path, data) as temporary:
        temporary.chmod(mode)
        move_durably(temporary, path)


def write_new(path: Path, data: bytes | str, mode: int = 0o600) -> None:
    """Write as `write_atomically` does, but raise FileExistsError if `path` exists."""
    with _temporary_file(path, data) as temporary:
        temporary.chmod(mode)
        sync(temporary)
        place_new(temporary, path)
    sync(path.parent)


def place_new(temporary: Path, path: Path) -> None:
    """Give a finished file this name, or raise FileExistsError. `temporary` may remain."""
    try:
        os.link(temporary, path)
    except OSError:  # It is taken, or the file system has no hard links.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        temporary.replace(path)


@contextmanager
def _temporary_file(path: Path, data: bytes | str) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def move_durably(source: Path, target: Path) -> None:
    """Rename a finished file. Its contents reach the disk before its new name does."""
    sync(source)
    source.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
