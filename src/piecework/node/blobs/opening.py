"""Opens the store that the settings name, and checks at once that it works."""

from pathlib import Path

from piecework.node.blobs.cleanup.evictor import Evictor
from piecework.node.blobs.pairing.deletion_claim import DeletionGuard
from piecework.node.blobs.pairing.marker import pair, read_marker
from piecework.node.blobs.quota.limits import StorageQuotas
from piecework.node.blobs.service import Blobs
from piecework.node.blobs.store.base import INCOMING, BlobStore, BlobsUnavailable, check_round_trip
from piecework.node.blobs.store.folder import FolderStore
from piecework.node.db.database import Database
from piecework.node.settings import NodeSettings


async def open_blobs(
    settings: NodeSettings, folder: Path, database: Database, decimals: int
) -> Blobs:
    """Open and pair the store. `folder` is the node's own, and `decimals` are the token's."""
    store, quotas = open_store(settings, folder)
    is_own = is_inside(store, folder)
    guard = deletion_guard_of(store, database, settings, folder)
    marker = await pair(store, database, guard, is_own=is_own, adopt=settings.adopt_blobs)
    # A node must start on a full disk, to serve what it has and to collect.
    if not isinstance(store, FolderStore):
        await check_round_trip(store)
    evictor = Evictor(database, settings, decimals)
    return Blobs(store, marker, guard, evictor, quotas, database, settings.retention_days * 86_400)


def deletion_guard_of(
    store: BlobStore, database: Database, settings: NodeSettings, folder: Path
) -> DeletionGuard:
    is_own = is_inside(store, folder)
    return DeletionGuard(
        store, database, is_own=is_own, is_alone=is_own and settings.database is None
    )


async def check_blobs(settings: NodeSettings, folder: Path) -> str:
    """Return what works, or raise an error that says what to fix. Safe beside a running node."""
    store, quotas = open_store(settings, folder)
    await read_marker(store)
    await check_round_trip(store)
    if (free := quotas.free_disk()) < settings.min_free_disk_bytes:
        raise BlobsUnavailable(
            f"The disk of {quotas.folder} has {free:,} bytes free, so the node takes no new "
            f"payloads. Free at least {settings.min_free_disk_bytes:,}."
        )
    return f"{store.name} can be written and read; {free / 2**30:,.1f} GiB of disk are free."


def open_store(settings: NodeSettings, folder: Path) -> tuple[BlobStore, StorageQuotas]:
    location = settings.blobs or str(folder / "blobs")
    if not location.startswith("s3://"):
        return FolderStore(Path(location)), _quotas_in(Path(location) / INCOMING, settings)
    try:
        from piecework.node.blobs.store.s3 import BucketStore
    except ImportError:
        raise BlobsUnavailable(
            "S3 needs obstore. Install piecework with its extra `s3`, as in "
            "pip install '.[s3]' in a clone."
        ) from None
    return BucketStore(location, settings.s3_timeout_secs), _quotas_in(folder / INCOMING, settings)


def is_inside(store: BlobStore, folder: Path) -> bool:
    own = folder.resolve() / "blobs"
    return isinstance(store, FolderStore) and Path(store.name).resolve() == own


def _quotas_in(scratch: Path, settings: NodeSettings) -> StorageQuotas:
    try:
        scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BlobsUnavailable(f"The folder {scratch} cannot be made: {error.strerror}.") from None
    return StorageQuotas(scratch, settings)
