"""Which blobs nobody has paid for, and which of those nothing needs.

A wallet's payments cover some bytes, its results first. What it stores beyond them is *unpaid*,
and those of its blobs that it used longest ago are taken for that part.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, or_, select, tuple_

from piecework.node.automations import automation_queries
from piecework.node.automations.tables import automation_events
from piecework.node.batches.tables import batches
from piecework.node.blobs import blob_queries
from piecework.node.blobs.blob_queries import PROMISED, BlobRecord, results_of
from piecework.node.blobs.cleanup import retention
from piecework.node.blobs.cleanup.retention import Moment
from piecework.node.blobs.tables import blob_usage, blobs, files
from piecework.node.blobs.usage import MIN_CHARGED_BYTES, UsageAccounts, usage_of
from piecework.node.market import payments
from piecework.node.market.tables import jobs
from piecework.node.relay.outbox_queries import named_by_unconfirmed

# Not even a purge takes a task of this size: its automation cost more gas than it costs to keep.
FREE_TASK_BYTES = 2**20
# A container is kept this much longer than the retention, so its payment must count as long.
_LONGEST_JOB_SECS = 2 * 86_400
_PAGE = 500

Cursor = tuple[int, bytes]


@dataclass(frozen=True)
class StoragePricing:
    bytes_per_token: int
    decimals: int
    retention_secs: int

    def credit(self, db: Connection, wallets: Collection[str], now: int) -> dict[str, int]:
        """Return the bytes that each has paid for, less its results. It may be negative."""
        paid = payments.paid_since(db, wallets, now - self.retention_secs - _LONGEST_JOB_SECS)
        usage = UsageAccounts(db, [results_of(wallet) for wallet in wallets]).usage
        return {
            wallet: paid[wallet] * self.bytes_per_token // 10**self.decimals
            - usage[results_of(wallet)].stored
            for wallet in wallets
        }


@dataclass(frozen=True)
class EvictionRule:
    """Which unpaid blobs an eviction may take, by when they were last used."""

    used_before: int
    takes_tasks: bool = False
    """Whether it also takes the tasks of pending automations above `FREE_TASK_BYTES`."""
    breaks_promises: bool = False
    """Whether it also takes what earlier releases stored."""


class EvictionPage(NamedTuple):
    blobs: dict[bytes, BlobRecord]
    size: int
    next: Cursor | None


def unpaid_bytes(
    db: Connection, pricing: StoragePricing, now: int, wallet: str | None
) -> dict[str, int]:
    """Return the wallets that have any, those with most first. `wallet` limits it to one."""
    account = blob_usage.c.account
    query = select(account, blob_usage.c.stored)
    query = query.where(account.startswith("0x") if wallet is None else account == wallet)
    stored = dict(db.execute(query).all())
    credit = pricing.credit(db, stored, now)
    unpaid = {name: size - max(credit[name], 0) for name, size in stored.items()}
    return {name: size for name, size in sorted(unpaid.items(), key=lambda x: -x[1]) if size > 0}


def find(
    db: Connection,
    pricing: StoragePricing,
    rule: EvictionRule,
    now: Moment,
    wallet: str,
    wanted: int,
    after: Cursor | None,
    *,
    drop: bool = False,
) -> EvictionPage:
    """Return the next of a wallet's blobs that may go, up to `wanted` bytes. `drop` evicts them.

    `now` is a confirmed block and its time, so no reorg revives a job that ended by then.
    """
    if not retention.has_reached(db, now.block):
        return EvictionPage({}, 0, None)
    table = blobs.c
    is_idle = table.used_until <= rule.used_before
    query = select(table.used_until, table.cid).where(
        table.owner == wallet,
        table.named,
        or_(is_idle, table.used_until == PROMISED) if rule.breaks_promises else is_idle,
    )
    if after is not None:
        query = query.where(tuple_(table.used_until, table.cid) > after)
    if not (rows := db.execute(query.order_by(table.used_until, table.cid).limit(_PAGE)).all()):
        return EvictionPage({}, 0, None)

    records = blob_queries.records(db, [row.cid for row in rows])
    needed = _needed(db, pricing, rule, now, records)
    found, size = {}, 0
    for _, cid in rows:
        if cid not in needed and size < wanted:
            found[cid] = records[cid]
            size += max(records[cid].size, MIN_CHARGED_BYTES)
    if drop:
        blob_queries.drop(db, found, now.wall)
    return EvictionPage(found, size, (rows[-1][0], rows[-1][1]) if len(rows) == _PAGE else None)


def _needed(
    db: Connection,
    pricing: StoragePricing,
    rule: EvictionRule,
    now: Moment,
    records: dict[bytes, BlobRecord],
) -> set[bytes]:
    cids = list(records)
    held = blob_queries.holders(db, cids) | {(cid, record.owner) for cid, record in records.items()}
    just_ended = select(jobs.c.task_cid).where(
        jobs.c.ended_block.between(now.block + 1, PROMISED), jobs.c.task_cid.in_(cids)
    )
    results = select(jobs.c.result_cid).where(
        jobs.c.result_cid.in_(cids), jobs.c.ended_at > now.chain - pricing.retention_secs
    )
    # The reports of a batch are how its owner finds the results.
    reports = select(files.c.cid).where(
        files.c.cid.in_(cids),
        batches.c.owner == files.c.owner,
        batches.c.completed > 0,
        or_(batches.c.output_file_id == files.c.id, batches.c.error_file_id == files.c.id),
    )
    # A reorg may bring back the task that an automation has just dropped. Its account holds it.
    changed = select(automation_events.c.automation_id).where(
        automation_events.c.block > now.block, automation_events.c.name.in_(["Defined", "Ended"])
    )
    accounts = {
        job.account for job in automation_queries.by_id(db, set(db.scalars(changed))).values()
    }
    needed = (
        retention.queued(db)
        | {cid for cid, _ in retention.live_jobs(db, cids, now.chain)}
        | {cid for query in (just_ended, results, reports) for cid in db.scalars(query)}
        | {cid for cid, holder in held if holder in accounts}
        | retention.of_batches(db, held)
        | {
            cid
            for cid, owner in retention.of_automations(db, held, now.chain)
            if cid in records and _keeps_task(db, pricing, rule, now, records[cid], owner)
        }
    )
    # Last, since it is the slowest search and most pages leave nothing to look for.
    rest = {cid.decode("latin-1") for cid in cids if cid not in needed}
    return needed | {cid.encode() for cid in named_by_unconfirmed(db, "blob", rest)}


def _keeps_task(
    db: Connection,
    pricing: StoragePricing,
    rule: EvictionRule,
    now: Moment,
    task: BlobRecord,
    owner: str,
) -> bool:
    """Return whether a pending automation of `owner` keeps this task, unpaid as it is."""
    if not rule.takes_tasks or task.size <= FREE_TASK_BYTES:
        return True
    # Anyone can fetch a blob and post it again, after which it counts against them.
    stored = usage_of(db, owner)[owner].stored
    return stored + task.size <= pricing.credit(db, [owner], now.wall)[owner]
