"""A backup is a folder that is laid out as a node's own, with a manifest that is written last."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import make_url

from piecework.node.db.database import is_postgres
from piecework.node.settings import NodeSettings
from piecework.protocol.errors import PieceworkError
from piecework.runtime.state import Stored

MANIFEST, DATABASE, ESCROW_KEYS, BLOBS = "backup.json", "node.db", "escrow-keys.json", "blobs"

Advance = Callable[[int], None]


class BackupError(PieceworkError):
    """A backup cannot be made, or restored."""


class Manifest(Stored):
    made_at: int
    chain_id: int
    job_registry: str
    block: int | None
    """The last one in its index."""
    digests: dict[str, str]
    """SHA-256, for each file that is not a blob. A blob's name is its digest."""
    blob_files: int | None
    """None if they were in a bucket, which is not copied."""


def database_file(settings: NodeSettings, folder: Path) -> Path | None:
    """Return the path of the SQLite database, or None on PostgreSQL."""
    if settings.database is None:
        return folder / DATABASE
    if is_postgres(settings.database):
        return None
    return Path(make_url(settings.database).database or "")


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, so that only its owner can read the copy."""
    with source.open("rb") as original:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(mode=0o600)
        with target.open("wb") as copy:
            shutil.copyfileobj(original, copy)
