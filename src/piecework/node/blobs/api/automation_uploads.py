"""Stores the task container that an automation's owner uploads."""

from collections.abc import Awaitable, Callable

from piecework.automation.state import AutomationState
from piecework.node.blobs.automation_containers import keep_containers
from piecework.node.blobs.blob_queries import NewBlob
from piecework.node.blobs.service import Blobs
from piecework.node.db.database import Database
from piecework.node.settings import NodeSettings


async def store_container(
    database: Database,
    blobs: Blobs,
    is_funded: Callable[[str], Awaitable[bool]],
    settings: NodeSettings,
    job: AutomationState,
    cid: str,
    container: bytes,
) -> None:
    """Store the container on its owner's account, and retain it for the automation."""
    await blobs.store(NewBlob(cid, container, job.owner, await is_funded(job.owner)))
    await database.write(keep_containers, [job], settings.retain_until())
