"""The rules that saved state keeps: one process, a known format, and one chain and registry.

Each part has its own class of error and its own way out, and so passes them in.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from piecework.protocol.errors import PieceworkError


class Stored(BaseModel):
    """A JSON document. A subclass whose layout changes overrides the default of `format`."""

    format: int = 1

    @classmethod
    def parse(cls, text: bytes | str, path: Path, error: type[PieceworkError]) -> Self | None:
        """None if it is damaged. A newer format raises `error`, since it must not be replaced."""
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
    way_out: str,
) -> None:
    """`saved` and `ours` are each a chain's id and a registry's address."""
    if saved != ours:
        raise error(
            f"{what} belongs to registry {saved[1]} on chain {saved[0]}, "
            f"not {ours[1]} on chain {ours[0]}. {way_out}"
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
