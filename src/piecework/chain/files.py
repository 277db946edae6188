"""Writing a file so that a crash leaves either the old contents or the new."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, data: bytes | str) -> None:
    """Replace `path` with `data`, readable by its owner alone and on disk by the time of return."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
        move_durably(Path(name), path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise


def move_durably(source: Path, target: Path) -> None:
    """Rename a finished file. Its contents reach the disk before its new name does."""
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
