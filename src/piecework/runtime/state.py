"""Checks on saved state: one process at a time, a known format, and the right deployment.

Each part has its own error class and advice, and so passes them in.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from piecework.protocol.errors import PieceworkError


class Stored(BaseModel):
    """A versioned JSON document. A subclass with a new layout raises the default `format`."""

    format: int = 1

    @classmethod
    def parse(cls, text: bytes | str, path: Path, error: type[PieceworkError]) -> Self | None:
        """Return the document, or None if it is damaged. A newer format raises `error`."""
        try:
            fields = json.loads(text)
        except ValueError:
            return None
        found = fields.get("format") if isinstance(fields, dict) else None
        if not isinstance(found, int):
            return None
        known = cls.model_fields["format"].default
        check_format(path, found, known, error)
        try:
            return cls.model_validate(fields) if found == known else None
        except ValidationError:
            return None


def check_format(what: Path | str, found: int, known: int, error: type[PieceworkError]) -> None:
    """Raise `error` if a newer release wrote the state, which must then not be replaced."""
    if found > known:
        raise error(
            f"{what} has format {found}, which is newer than the {known} that this piecework "
            "reads. Upgrade piecework."
        )


def check_deployment(
    what: Path,
    saved: tuple[int, str],
    ours: tuple[int, str],
    error: type[PieceworkError],
    advice: str,
) -> None:
    """Raise `error` if the state belongs to another pair of chain id and registry address."""
    if saved != ours:
        raise error(
            f"{what} belongs to registry {saved[1]} on chain {saved[0]}, "
            f"not {ours[1]} on chain {ours[0]}. {advice}"
        )


@contextmanager
def lock_folder(folder: Path, *, if_held: PieceworkError) -> Iterator[None]:
    """Make the folder, and keep other processes out until the block ends or this one dies."""
    # Every command reads a deployment through this module, and only servers take a lock.
    from filelock import FileLock, Timeout

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise if_held from None
    try:
        yield
    finally:
        lock.release()
