"""Puts a backup in place. The database goes last, so a restore that is cut short is run again."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, create_engine, inspect, select, text

from piecework.node.blobs.opening import is_inside, open_store
from piecework.node.blobs.pairing import pairing_queries
from piecework.node.blobs.pairing.deletion_claim import DeletionClaim, write_claim
from piecework.node.blobs.pairing.marker import Marker, read_marker
from piecework.node.blobs.service import cid_of_file
from piecework.node.blobs.store.base import COLLECTOR, MARKER, BlobStore, blob_at
from piecework.node.blobs.store.folder import FolderStore
from piecework.node.db.copying import copy_tables
from piecework.node.db.database import Database, revision_of, sqlite_url
from piecework.node.db.tables import deployment
from piecework.node.key_escrow.keys import Ring, read_ring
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
from piecework.ops.backup.stale_work import Withdrawn, drop_stale_work
from piecework.runtime.files import move_durably, write_atomically
from piecework.runtime.state import lock_folder

_OTHER_NODES = text(
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
    "AND application_name LIKE 'piecework%' AND pid <> pg_backend_pid()"
)


async def restore(
    backup: Path, settings: NodeSettings, folder: Path, advance: Advance
) -> tuple[Manifest, Withdrawn]:
    """Restore into `folder`, or what `settings` name. Nothing is overwritten."""
    manifest, keys = await asyncio.to_thread(_verified, backup, advance)
    file = database_file(settings, folder)
    with _held(settings, folder) as target:
        if file is None:
            await target.read(_require_unused)
        else:
            _require_absent(file)

        store = None if manifest.blob_files is None else open_store(settings, folder)[0]
        # A store that is in use may be a running node's, with this restore only a test.
        is_ours = store and (is_inside(store, folder) or await read_marker(store) is None)
        if store is not None:
            await _put_blobs(backup / BLOBS, keys, store, advance)
        if ESCROW_KEYS in manifest.digests:
            _put_escrow_keys(backup / ESCROW_KEYS, folder / ESCROW_KEYS, manifest)

        with tempfile.TemporaryDirectory(".partial", ".", file.parent if file else folder) as aside:
            copy = Path(aside) / DATABASE
            copy_file(backup / DATABASE, copy)
            with closing(Database(sqlite_url(copy))) as prepared:
                withdrawn = await prepared.write(drop_stale_work)
            if file is None:
                await target.write(_fill, copy, advance)
            else:
                move_durably(copy, file)
        if store is not None and is_ours and await store.find(MARKER):
            await _claim(store, target)
    return manifest, withdrawn


async def restore_in_place(settings: NodeSettings, folder: Path) -> Withdrawn:
    """Prepare a database that was restored by other means, such as pg_restore."""
    file = database_file(settings, folder)
    if file is not None and not file.is_file():
        raise BackupError(f"There is no database at {file}. Give the node's --dir or --database.")
    with _held(settings, folder) as target:
        withdrawn = await target.write(_withdraw_alone)
        store = FolderStore(Path(settings.blobs or folder / BLOBS))
        if is_inside(store, folder) and await store.find(COLLECTOR):
            await _claim(store, target)
        return withdrawn


async def _claim(store: BlobStore, database: Database) -> None:
    location = await database.read(pairing_queries.location)
    await write_claim(store, DeletionClaim(database=location, collections=0))


@contextmanager
def _held(settings: NodeSettings, folder: Path) -> Iterator[Database]:
    """Lock the node's folder, and yield its database, which opens on first use."""
    with (
        lock_folder(folder, if_held=BackupError(f"A node is using {folder}. Stop it first.")),
        closing(Database(settings.database or sqlite_url(folder / DATABASE))) as database,
    ):
        yield database


def _verified(backup: Path, advance: Advance) -> tuple[Manifest, list[str]]:
    """Check a backup's digests, and return its manifest and the keys of its blobs."""

    def damaged(what: str) -> BackupError:
        return BackupError(f"The backup in {backup} is damaged: {what}. Use another.")

    path = backup / MANIFEST
    if not path.is_file():
        raise BackupError(
            f"{backup} has no {MANIFEST}. Name a folder that `piecework backup` made."
        )
    manifest = Manifest.parse(path.read_bytes(), path, BackupError)
    if manifest is None:
        raise damaged(f"{MANIFEST} cannot be read")
    for name, digest in manifest.digests.items():
        if not (backup / name).is_file() or digest_of(backup / name) != digest:
            raise damaged(f"{name} is not as it was written")

    keys = []
    for path in (backup / BLOBS).glob("??/*"):
        if blob := blob_at(key := f"{path.parent.name}/{path.name}"):
            with path.open("rb") as file:
                if cid_of_file(file).encode() != blob[0]:
                    raise damaged(f"{BLOBS}/{key} is not as it was written")
            keys.append(key)
            advance(1)
    if len(keys) < (manifest.blob_files or 0):
        raise damaged(f"it has {len(keys):,} of its {manifest.blob_files:,} blobs")
    return manifest, keys


def _require_absent(file: Path) -> None:
    # SQLite would replay another database's log into the restored one.
    for path in (file, file.with_name(f"{file.name}-wal")):
        if path.exists():
            raise BackupError(f"{path} exists, and is never overwritten. Move it away first.")
    file.parent.mkdir(parents=True, exist_ok=True)


def _is_used(db: Connection) -> bool:
    has_tables = inspect(db).has_table(deployment.name)
    return has_tables and db.execute(select(deployment)).first() is not None


def _require_unused(db: Connection) -> None:
    if revision_of(db) is not None:
        raise BackupError("A node has used that database, so it is left alone. Name an empty one.")


async def _put_blobs(source: Path, keys: list[str], store: BlobStore, advance: Advance) -> None:
    """Copy the blobs that the store lacks. Those that it has, newer ones too, stay."""
    if (source / MARKER).exists():
        content = (source / MARKER).read_bytes()
        await store.create(MARKER, content)
        if await read_marker(store) != Marker.model_validate_json(content):
            raise BackupError(f"{store.name} holds the blobs of another node. Name other --blobs.")
    for key in keys:
        if await store.find(key) is None:
            with (source / key).open("rb") as file:
                await store.write(key, file)
        advance(1)


def _put_escrow_keys(source: Path, target: Path, manifest: Manifest) -> None:
    """Merge the backup's keys with any on disk, which may be newer."""
    empty = Ring(chain_id=manifest.chain_id, job_registry=manifest.job_registry, keys=[])
    ring = read_ring(target, empty).taking_in(read_ring(source, empty), int(time.time()))
    write_atomically(target, ring.model_dump_json(exclude={"taken_in"}))


def _fill(db: Connection, file: Path, advance: Advance) -> None:
    _require_unused(db)
    engine = create_engine(sqlite_url(file))
    try:
        with engine.connect() as source:
            copy_tables(db, source, advance)
    finally:
        engine.dispose()


def _withdraw_alone(db: Connection) -> Withdrawn:
    if not _is_used(db):
        raise BackupError("That database holds no node's state. Restore the dump into it first.")
    if db.dialect.name == "postgresql" and db.scalar(_OTHER_NODES):
        raise BackupError("A node is using that database. Stop every process first.")
    return drop_stale_work(db)
