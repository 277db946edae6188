"""Copies a running node's state.

The database goes first, as one snapshot. A blob is on disk before anything that names it is
accepted, and an escrow key before anybody can seal to it, so the later copies have all it needs.
"""

import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from piecework.node.blobs.store.base import MARKER, blob_at
from piecework.node.settings import NodeSettings
from piecework.ops.backup.layout import (
    BLOBS,
    DATABASE,
    ESCROW_KEYS,
    MANIFEST,
    Advance,
    BackupError,
    Manifest,
    copy_file,
    database_file,
    digest_of,
)
from piecework.runtime.files import sync, write_atomically


def back_up(settings: NodeSettings, folder: Path, target: Path, advance: Advance) -> Manifest:
    """Copy the node in `folder` to `target`, which appears whole or not at all."""
    database = database_file(settings, folder)
    if database is None:
        raise BackupError(
            "A database on PostgreSQL is backed up with pg_dump. See docs/reference/storage.md."
        )
    if not database.is_file():
        raise BackupError(
            f"There is no database at {database}. Give the node's --dir or --database."
        )
    if target.exists():
        raise BackupError(f"{target} exists already. Name a new folder.")
    blobs = _blob_folder(settings, folder)

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as temporary:
        copy, made_at = Path(temporary) / "backup", int(time.time())
        copy.mkdir(mode=0o700)
        chain_id, job_registry, block, has_marker = _snapshot(database, copy / DATABASE)
        if blobs is not None and has_marker and not (blobs / MARKER).exists():
            raise BackupError(f"{blobs} is not where this node's blobs are. Give its --blobs.")
        blob_files = None if blobs is None else _copy_blobs(blobs, copy / BLOBS, advance)
        with suppress(FileNotFoundError):
            copy_file(folder / ESCROW_KEYS, copy / ESCROW_KEYS)

        names = (DATABASE, ESCROW_KEYS, f"{BLOBS}/{MARKER}")
        manifest = Manifest(
            made_at=made_at,
            chain_id=chain_id,
            job_registry=job_registry,
            block=block,
            digests={name: digest_of(copy / name) for name in names if (copy / name).exists()},
            blob_files=blob_files,
        )
        write_atomically(copy / MANIFEST, manifest.model_dump_json(indent=2))
        for path in (*copy.rglob("*"), copy):
            sync(path)
        copy.rename(target)
    sync(target.parent)
    return manifest


def _blob_folder(settings: NodeSettings, folder: Path) -> Path | None:
    location = settings.blobs or str(folder / BLOBS)
    if location.startswith("s3://"):
        return None
    if not Path(location).is_dir():
        raise BackupError(f"There are no blobs at {location}. Give the node's --blobs.")
    return Path(location)


def _snapshot(database: Path, target: Path) -> tuple[int, str, int | None, bool]:
    """Copy the database unmigrated, so that a newer piecework can back up an older node."""
    try:
        with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect(target)) as copy:
            live.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
            if (fault := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(fault)
            bound = copy.execute("SELECT chain_id, job_registry FROM deployment").fetchone()
            if bound is None:
                raise sqlite3.DatabaseError("no node has used it yet")
            (block,) = copy.execute("SELECT max(block) FROM checkpoints").fetchone()
            paired = "SELECT 1 FROM sqlite_master WHERE name = 'blob_store'"
            return bound[0], bound[1], block, copy.execute(paired).fetchone() is not None
    except sqlite3.Error as error:
        raise BackupError(f"{database} cannot be copied: {error}.") from None


def _copy_blobs(source: Path, target: Path, advance: Advance) -> int:
    target.mkdir()
    with suppress(FileNotFoundError):
        copy_file(source / MARKER, target / MARKER)
    copied = 0
    # Unlike a glob, this fails on a folder that it may not read.
    for part in (part for part in source.iterdir() if len(part.name) == 2 and part.is_dir()):
        for path in part.iterdir():
            if blob_at(key := f"{part.name}/{path.name}"):
                with suppress(FileNotFoundError):  # it was collected just now
                    copy_file(path, target / key)
                    copied += 1
                    advance(1)
    return copied
