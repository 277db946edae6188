"""Stores and retains the task containers of the compute jobs that automations will start."""

from collections.abc import Sequence

from sqlalchemy import Connection

from piecework.automation.state import AutomationState
from piecework.node.automations.automation_queries import locations_in
from piecework.node.blobs import blob_queries


def keep_containers(db: Connection, jobs: Sequence[AutomationState], retain_until: int) -> None:
    """Retain their containers until then, and afterwards while their automation lists them."""
    listed = [(cid, job) for job in jobs for cid in locations_in(job)]
    blob_queries.name(
        db, [blob_queries.Naming(cid, job.owner, retain_until) for cid, job in listed]
    )
    # The account is who posts the job.
    blob_queries.share(db, [(cid, job.owner, job.account) for cid, job in listed])
