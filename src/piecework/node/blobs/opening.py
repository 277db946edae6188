"""Opens the store that the settings name, and finds out at once whether it works."""

from pathlib import Path

from piecework.node.blobs.blobs import Blobs
from piecework.node.blobs.collector import Collector
from piecework.node.blobs.evicting import Evictor
from piecework.node.blobs.folder import FolderStore
from piecework.node.blobs.marker import pair, read_marker
from piecework.node.blobs.quotas import StorageQuotas
from piecework.node.blobs.stores import INCOMING, BlobsUnavailable, Store, try_out
from piecework.node.db.database import Database
from piecework.node.settings import NodeSettings


async def open_blobs(
    settings: NodeSettings, folder: Path, database: Database, decimals: int
) -> Blobs:
    """`folder` is the node's own, and `decimals` are the payment token's."""
    store, room = open_store(settings, folder)
    is_own = is_inside(store, folder)
    collector = collector_of(store, database, settings, folder)
    marker = await pair(store, database, collector, is_own=is_own, adopt=settings.adopt_blobs)
    # A node must start on a full disk, to serve what it has and to collect.
    if not isinstance(store, FolderStore):
        await try_out(store)
    evictor = Evictor(database, settings, decimals)
    return Blobs(store, marker, collector, evictor, room, database, settings)


def collector_of(
    store: Store, database: Database, settings: NodeSettings, folder: Path
) -> Collector:
    is_own = is_inside(store, folder)
    return Collector(store, database, is_own=is_own, is_alone=is_own and settings.database is None)


async def check_blobs(settings: NodeSettings, folder: Path) -> str:
    """Says what works, or raises an error that says what to fix. Safe beside a running node."""
    store, room = open_store(settings, folder)
    await read_marker(store)
    await try_out(store)
    if (free := room.free_disk()) < settings.min_free_disk_bytes:
        raise BlobsUnavailable(
            f"The disk of {room.folder} has {free:,} bytes free, so the node takes no new "
            f"payloads. Free at least {settings.min_free_disk_bytes:,}."
        )
    return f"{store.name} can be written and read; {free / 2**30:,.1f} GiB of disk are free."


def open_store(settings: NodeSettings, folder: Path) -> tuple[Store, StorageQuotas]:
    location = settings.blobs or str(folder / "blobs")
    if not location.startswith("s3://"):
        return FolderStore(Path(location)), _room_in(Path(location) / INCOMING, settings)
    try:
        from piecework.node.blobs.s3 import S3
    except ImportError:
        message = "S3 needs a library that is not installed: pip install 'piecework[s3]'."
        raise BlobsUnavailable(message) from None
    return S3(location, settings.s3_timeout_secs), _room_in(folder / INCOMING, settings)


def is_inside(store: Store, folder: Path) -> bool:
    own = folder.resolve() / "blobs"
    return isinstance(store, FolderStore) and Path(store.name).resolve() == own


def _room_in(scratch: Path, settings: NodeSettings) -> StorageQuotas:
    try:
        scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BlobsUnavailable(f"The folder {scratch} cannot be made: {error.strerror}.") from None
    return StorageQuotas(scratch, settings)
