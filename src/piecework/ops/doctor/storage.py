"""Checks a node's database and blobs. It is safe beside a running node."""

import tempfile
from contextlib import closing
from pathlib import Path

from alembic.runtime.migration import MigrationContext
from sqlalchemy import URL, Connection, inspect, make_url, select
from sqlalchemy.exc import DatabaseError

from piecework.chain.deployment import Deployment
from piecework.node.blobs.opening import check_blobs, deletion_guard_of, open_store
from piecework.node.blobs.pairing.deletion_claim import MAY_BE_A_COPY
from piecework.node.blobs.pairing.marker import mismatch, read_marker
from piecework.node.blobs.pairing.pairing_queries import Pairing
from piecework.node.blobs.store.base import INCOMING
from piecework.node.blobs.store.folder import FolderStore
from piecework.node.blobs.tables import blob_store
from piecework.node.db.database import (
    Database,
    check_deployment,
    is_postgres,
    known_revisions,
    revision_of,
    sqlite_url,
)
from piecework.node.db.tables import deployment as deployment_table
from piecework.node.settings import NodeSettings
from piecework.ops.doctor.findings import Findings, fault, ok, warning

_UNPAIRED = Pairing(database_id="", store_id=None)
_NEW = "A node sets it up when it starts. If one has run before, it was given another."


async def check_database(deployment: Deployment, settings: NodeSettings, folder: Path) -> Findings:
    if (url := existing_database(settings, folder)) is None:
        yield warning(f"There is no database file yet. {_NEW}")
        return
    database = Database(url)
    try:
        revision, bound = await database.read(_revision_and_deployment)
    except DatabaseError:
        yield fault("It is damaged, or this user may not read it. Check that, or restore a backup.")
        return
    finally:
        database.close()

    known = known_revisions()
    if revision is None:
        yield warning(f"It is reachable, and has none of a node's tables yet. {_NEW}")
    elif revision not in known:
        yield fault(f"It has format {revision}, from a newer piecework. Upgrade piecework.")
    else:
        if bound is not None:
            check_deployment(bound, deployment.chain_id, deployment.contracts.job_registry)
        if revision == known[0]:
            yield ok(f"It is reachable, has format {revision}, and belongs to this deployment.")
        else:
            yield warning(
                f"It has format {revision}. Back it up: a node migrates it to {known[0]} at start."
            )


async def check_blob_store(settings: NodeSettings, folder: Path) -> Findings:
    in_s3 = (settings.blobs or "").startswith("s3://")
    home = folder if in_s3 else Path(settings.blobs or folder / "blobs")
    if _exists(home / INCOMING):
        yield ok(await check_blobs(settings, folder))
        return
    # The check would make the node's folders, perhaps as another user, so it is given stand-ins.
    with tempfile.TemporaryDirectory(dir=_nearest_to(home)) as scratch:
        trial = settings if in_s3 else settings.model_copy(update={"blobs": scratch})
        verdict = await check_blobs(trial, Path(scratch))
    yield ok(verdict) if in_s3 else warning(f"{home} can be written, and is not in use yet. {_NEW}")


async def check_pairing(settings: NodeSettings, folder: Path) -> Findings:
    """Check that the blobs are the database's own, without which a node does not start."""
    pairing = _UNPAIRED
    if url := existing_database(settings, folder):
        with closing(Database(url)) as database:
            pairing = await database.read(_pairing)
    own = folder / "blobs"
    with tempfile.TemporaryDirectory() as scratch:
        if (settings.blobs or "").startswith("s3://"):
            store, is_own = open_store(settings, Path(scratch))[0], False
        else:
            home = Path(settings.blobs or own)
            store, is_own = FolderStore(home), _is_same(home, own)
        if error := mismatch(store, await read_marker(store), pairing, is_own=is_own):
            yield (warning if settings.adopt_blobs else fault)(str(error))
        elif url and pairing.store_id is not None:
            with closing(Database(url)) as database:
                is_current = await database.read(revision_of) == known_revisions()[0]
                collector = deletion_guard_of(store, database, settings, folder)
                if is_current and not await collector.may_delete():
                    yield warning(MAY_BE_A_COPY.format(store=store.name))


def existing_database(settings: NodeSettings, folder: Path) -> str | URL | None:
    """Return the database's URL, or None if connecting would create its file."""
    url = settings.database or sqlite_url(folder / "node.db")
    return url if is_postgres(url) or _exists(str(make_url(url).database)) else None


def _pairing(db: Connection) -> Pairing:
    has_table = inspect(db).has_table(blob_store.name)
    row = db.execute(select(*blob_store.c[Pairing._fields])).first() if has_table else None
    return Pairing(*row) if row else _UNPAIRED


def _exists(path: Path | str) -> bool:
    return Path(path).exists()


def _is_same(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve()


def _nearest_to(path: Path) -> Path:
    return next(filter(Path.exists, (path, *path.absolute().parents)))


def _revision_and_deployment(db: Connection) -> tuple[str | None, tuple[int, str] | None]:
    revision = MigrationContext.configure(db).get_current_revision()
    if not inspect(db).has_table(deployment_table.name):
        return revision, None
    row = db.execute(select(deployment_table.c.chain_id, deployment_table.c.job_registry)).first()
    return revision, None if row is None else (row.chain_id, row.job_registry)
