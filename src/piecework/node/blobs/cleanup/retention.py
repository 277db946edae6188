"""Finds the blobs whose retention has ended, and manages the trash.

A blob's time is on the wall clock, but what needs it lives by the chain's, which may lag or
stop. So a blob whose time is up goes only if nothing in the index can still use it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, select, update

from piecework.node.automations import automation_queries
from piecework.node.batches.tables import batches
from piecework.node.blobs import blob_queries
from piecework.node.blobs.automation_containers import keep_containers
from piecework.node.blobs.blob_queries import NOBODY, RESULTS, Naming
from piecework.node.blobs.tables import blob_trash, files
from piecework.node.blobs.tables import blobs as blob_records
from piecework.node.indexer.tables import checkpoints
from piecework.node.market.tables import jobs
from piecework.node.relay.tables import outbox
from piecework.protocol.jobs import State

_DAY = 86_400
_LOOK_AGAIN_SECS = 300
# A file is deleted twice, this far apart, and meanwhile its name is not used again. So a write or
# a delete that was held up on its way neither leaves an orphan nor hits a newer copy.
SECOND_DELETE_SECS = _DAY

_THAT_FILE = (blob_trash.c.cid == bindparam("blob"), blob_trash.c.generation == bindparam("copy"))


@dataclass(frozen=True)
class Moment:
    wall: int
    chain: int
    block: int
    """The index had reached it after both clocks were read."""


class Trash(NamedTuple):
    cid: bytes
    generation: int
    deleted: bool


def has_reached(db: Connection, block: int) -> bool:
    """Return whether the index has that block. One that was rolled back may not know of a job."""
    indexed = db.scalar(select(func.max(checkpoints.c.block)))
    return indexed is not None and indexed >= block


def release_due(db: Connection, now: Moment, retention: int, limit: int) -> tuple[int, int]:
    """Drop expired blobs that nothing needs. Return how many were examined, and dropped."""
    if not has_reached(db, now.block):
        return 0, 0
    overdue = select(blob_records.c.cid).where(blob_records.c.keep_until < now.wall).limit(limit)
    if not (cids := db.scalars(overdue).all()):
        return 0, 0
    # A job may have been indexed before its container came, or outlive it on a chain that lags.
    until = now.wall + max(retention, _DAY)
    namings = [Naming(cid, owner, until) for cid, owner in live_jobs(db, cids, now.chain)]
    blob_queries.name(db, namings)
    _name_late_blobs(db, cids, now, retention)
    due = {
        cid: each
        for cid, each in blob_queries.records(db, cids).items()
        if each.keep_until < now.wall
    }

    held = blob_queries.holders(db, due) | {(cid, record.owner) for cid, record in due.items()}
    # The longest wait comes last, and wins.
    waits = dict.fromkeys(queued(db) | of_batches(db, held), _LOOK_AGAIN_SECS)
    waits |= {cid: _DAY for cid, _ in of_automations(db, held, now.chain - retention)}
    waits |= {each.cid: until - now.wall for each in namings if (each.cid, NOBODY) in held}
    blob_queries.postpone(db, {cid: now.wall + wait for cid, wait in waits.items() if cid in due})
    unneeded = {cid: record for cid, record in due.items() if cid not in waits}
    blob_queries.drop(db, unneeded, now.wall)
    return len(cids), len(unneeded)


def _name_late_blobs(db: Connection, cids: Collection[bytes], now: Moment, retention: int) -> None:
    """Apply the references of events that were indexed before their blobs arrived."""
    records = blob_queries.records(db, cids)
    others = [cid for cid, each in records.items() if not each.owner.startswith(RESULTS)]
    settles = select(jobs.c.result_cid, jobs.c.ended_at).where(
        jobs.c.result_cid.in_(others),
        jobs.c.ended_at > now.chain - retention,
    )
    until = now.wall + retention
    namings = [Naming(cid, RESULTS, until - (now.chain - at)) for cid, at in db.execute(settles)]

    if unnamed := {cid for cid, each in records.items() if not each.named}:
        # A reorg may yet bring these jobs back.
        blocks = select(func.min(checkpoints.c.block), func.max(checkpoints.c.block))
        oldest, newest = db.execute(blocks).one()
        just_ended = select(jobs.c.task_cid, jobs.c.owner).where(
            jobs.c.ended_block.between(oldest, newest), jobs.c.task_cid.in_(unnamed)
        )
        namings += [Naming(cid, owner, until) for cid, owner in db.execute(just_ended)]
        pending = automation_queries.unended(db, None, now.chain)
        waiting = [
            job for job in pending if unnamed.intersection(automation_queries.locations_in(job))
        ]
        keep_containers(db, waiting, now.wall + _DAY)
    blob_queries.name(db, namings)


def queued(db: Connection) -> set[bytes]:
    return {cid.encode() for cid in db.scalars(select(outbox.c.blob)) if cid}


def live_jobs(db: Connection, cids: Collection[bytes], now: int) -> Iterator[tuple[bytes, str]]:
    """Yield the container and the owner of each open or claimed job among `cids`."""
    named = select(jobs.c.task_cid, jobs.c.owner).where(jobs.c.task_cid.in_(cids))
    for live in (
        (jobs.c.state == State.OPEN, jobs.c.expires_at >= now),
        (jobs.c.state == State.CLAIMED, jobs.c.claimed_at + jobs.c.sla_secs >= now),
    ):
        yield from ((cid, owner) for cid, owner in db.execute(named.where(*live)))


def of_automations(
    db: Connection, held: Collection[tuple[bytes, str]], since: int
) -> Iterator[tuple[bytes, str]]:
    """Yield the tasks that automations have listed since then, each with their owner."""
    holders = {holder for _, holder in held}
    for job in automation_queries.unended(db, None if NOBODY in holders else holders, since):
        for cid in automation_queries.locations_in(job):
            if (cid, job.owner) in held or (cid, NOBODY) in held:
                yield cid, job.owner


def of_batches(db: Connection, held: Collection[tuple[bytes, str]]) -> set[bytes]:
    """Return running batches' files, and the uploads that they name or, unread, may name."""
    columns = (batches.c.id, batches.c.owner, batches.c.input_cid, batches.c.in_progress_at)
    running = db.execute(select(*columns).where(batches.c.finished_at.is_(None))).all()
    ids = {batch.id for batch in running}
    unread = {batch.owner for batch in running if batch.in_progress_at is None}
    uploads = select(files.c.cid, files.c.owner).where(
        files.c.purpose == "input", files.c.cid.in_({cid for cid, _ in held})
    )
    return (
        {batch.input_cid.encode() for batch in running}
        | {cid for cid, holder in held if holder in ids}
        | {cid for cid, owner in db.execute(uploads) if owner in unread}
    )


def trash_due(db: Connection, now: int, limit: int) -> list[Trash]:
    query = select(blob_trash.c.cid, blob_trash.c.generation, blob_trash.c.deleted)
    return [Trash(*row) for row in db.execute(query.where(blob_trash.c.due_at <= now).limit(limit))]


def note_deleted(db: Connection, trash: Sequence[Trash], now: int) -> None:
    def keys(*, deleted: bool) -> list[Mapping[str, object]]:
        return [{"blob": t.cid, "copy": t.generation} for t in trash if t.deleted == deleted]

    if once := keys(deleted=False):
        again = update(blob_trash).values(deleted=True, due_at=now + SECOND_DELETE_SECS)
        db.execute(again.where(*_THAT_FILE), once)
    if twice := keys(deleted=True):
        db.execute(delete(blob_trash).where(*_THAT_FILE, blob_trash.c.deleted), twice)
