"""Writing a file so that a crash leaves either the old contents or the new."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, data: bytes | str) -> None:
    """Replace `path` with `data`, readable by its owner alone and on disk by the time of return."""
    with _draft_of(path, data) as draft:
        move_durably(draft, path)


def write_new(path: Path, data: bytes | str, mode: int = 0o600) -> None:
    """As `write_atomically`, but raises FileExistsError and replaces nothing."""
    with _draft_of(path, data) as draft:
        draft.chmod(mode)
        sync(draft)
        place_new(draft, path)
    sync(path.parent)


def place_new(draft: Path, path: Path) -> None:
    """Give a finished file this name, or raise FileExistsError. `draft` may be left."""
    try:
        os.link(draft, path)
    except OSError:  # It is taken, or the file system has no hard links.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        draft.replace(path)


@contextmanager
def _draft_of(path: Path, data: bytes | str) -> Iterator[Path]:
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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
