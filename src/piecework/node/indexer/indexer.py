"""Turns the follower's events into the index and the catalog, and wakes whoever waits on them.

The leader writes the index. Every process, the leader too, learns from the news what has changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from piecework.chain.deployment import Addresses
from piecework.chain.logs.checksums import VerifiedBlock, checksum_of
from piecework.chain.logs.follower import BlockRef, MissingHistory
from piecework.chain.registries.contracts import Event
from piecework.node.blobs.blob_queries import RESULTS, Naming
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.election import LeaderTerm
from piecework.node.cluster.wakeups import Wakeups
from piecework.node.db.database import Database
from piecework.node.index_view import BEFORE_GENESIS, IndexView, new_jobs_topic
from piecework.node.indexer import index_queries
from piecework.node.indexer.index_queries import Changes, Values
from piecework.node.market.catalog import Catalog
from piecework.node.settings import NodeSettings
from piecework.protocol.ids import to_hex
from piecework.protocol.jobs import MAX_EXPIRY, Cause, State
from piecework.protocol.money import price

# As plain numbers, which the database's driver takes much sooner than an enum's members.
_OPEN, _CLAIMED, _SETTLED, _CANCELLED = map(int, State)
_BY_SETTLING = int(Cause.SETTLED)


book_of = new_jobs_topic


@dataclass(frozen=True)
class Applied:
    block: int
    catalog_events: Sequence[tuple[str, Values]]
    moved: Sequence[str]
    """The jobs that were claimed or ended."""
    models: Sequence[int]
    """Those that have new jobs."""


@dataclass(frozen=True)
class RolledBack:
    pass


class Indexer:
    """What every process holds of the index in memory."""

    def __init__(
        self, database: Database, news: EventBus, signals: Wakeups, index: IndexView
    ) -> None:
        self._database = database
        self._news = news
        self._signals = signals
        self._loaded_upto = 0
        self._index = index
        news.snapshot(self._read, self._adopt)
        news.subscribe(Applied, self._on_applied)
        news.subscribe(RolledBack, self._on_rolled_back)

    def _read(self, db: Connection) -> tuple[Catalog, int, int]:
        block = next((block for block, _ in index_queries.recent_checkpoints(db)), BEFORE_GENESIS)
        return (
            Catalog.from_history(index_queries.catalog_history(db)),
            block,
            self._news.last_number(db),
        )

    def _adopt(self, state: tuple[Catalog, int, int]) -> None:
        self._index.rollbacks += self._index.block != BEFORE_GENESIS
        self._index.catalog, self._index.block, self._loaded_upto = state
        self._signals.send_all()

    def _on_applied(self, applied: Applied, stamp: Stamp) -> None:
        # What was read after a rollback may already hold the blocks that followed it.
        if stamp.number > self._loaded_upto:
            catalog = self._index.catalog.copy() if applied.catalog_events else self._index.catalog
            for name, args in applied.catalog_events:
                catalog.apply(name, args)
            self._index.catalog, self._index.block = catalog, applied.block
        self._signals.send(applied.moved)
        self._signals.send(map(book_of, applied.models))

    async def _on_rolled_back(self, *_: object) -> None:
        self._adopt(await self._database.read(self._read))


class IndexWriter:
    """The sink of the leader's follower."""

    def __init__(
        self, term: LeaderTerm, index: IndexView, settings: NodeSettings, addresses: Addresses
    ) -> None:
        self._compute = {
            addresses.job_registry,
            addresses.provider_registry,
            addresses.ask_registry,
        }
        self._term = term
        self._index = index
        self._settings = settings

    async def checkpoints(self) -> list[BlockRef]:
        return [BlockRef(*row) for row in await self._term.read(index_queries.recent_checkpoints)]

    async def tally_at(self, block: int) -> int | None:
        return await self._term.read(index_queries.tally_at, block)

    async def audited(self) -> VerifiedBlock | None:
        return await self._term.read(index_queries.audited)

    async def mark_audited(self, mark: VerifiedBlock) -> None:
        await self._term.write(index_queries.mark_audited, mark)

    async def apply(self, events: list[Event], upto: BlockRef) -> None:
        # Readers keep the old catalog until the database has the new one's events.
        catalog = self._index.catalog.copy()
        # The two kinds of job use some of the same names for their events.
        compute = [event for event in events if event.address in self._compute]
        try:
            changes = changes_for(compute, catalog, self._settings.retain_until())
        except LookupError:
            raise MissingHistory(
                f"The RPC endpoint has left out logs that those up to block {upto.number} need."
            ) from None
        changes.tally = checksum_of(events)
        changes.automation_events = [e for e in events if e.address not in self._compute]

        def write(db: Connection) -> Applied:
            index_queries.apply(db, changes, upto.number, upto.hash)
            return Applied(
                upto.number,
                [(event["name"], event["args"]) for event in changes.catalog_events],
                [step["id"] for step in changes.claims + changes.ends],
                list({post["model_id"] for post in changes.posts}),
            )

        await self._term.announce(write)

    async def rollback(self, to: BlockRef | None) -> None:
        def write(db: Connection) -> RolledBack:
            index_queries.roll_back(db, BEFORE_GENESIS if to is None else to.number)
            return RolledBack()

        await self._term.announce(write)


def changes_for(events: Sequence[Event], catalog: Catalog, retain_until: int) -> Changes:
    """Advances `catalog` as it goes, since a job takes the fees of its own moment."""
    changes = Changes(retain_until)
    for event in events:
        args = event.args
        match event.name:
            case "Posted":
                changes.posts.append(_post(event, catalog))
                until = retain_until + MAX_EXPIRY + args["slaSecs"]
                changes.namings.append(Naming(args["taskCid"], args["owner"], until))
            case "Prepaid":
                changes.posts[-1]["prepaid"] = True
            case "Claimed":
                changes.claims.append(_claim(event))
            case "Settled":
                changes.ends.append(_end(event, _SETTLED, _BY_SETTLING))
                changes.namings.append(Naming(args["resultCid"], RESULTS, retain_until))
            case "Ended":
                changes.ends.append(_end(event, _CANCELLED, args["cause"]))
            case name if catalog.apply(name, args):
                changes.catalog_events.append(
                    {"block": event.block, "log_index": event.log_index, "name": name, "args": args}
                )
    return changes


def _post(event: Event, catalog: Catalog) -> Values:
    args = event.args
    cap = price(args["rateIn"], args["unitsIn"], args["rateOut"], args["unitsOut"])
    return {
        "job_id": to_hex(args["jobId"]),
        "state": _OPEN,
        "owner": args["owner"],
        "c": args["c"],
        "model_id": args["modelId"],
        "sla_secs": args["slaSecs"],
        "rate_in": args["rateIn"],
        "rate_out": args["rateOut"],
        "units_in": args["unitsIn"],
        "units_out": args["unitsOut"],
        "designated": args["designated"],
        "expires_at": args["expiresAt"],
        "task_cid": args["taskCid"],
        "fee_bps": catalog.fees.fee_bps,
        "gas_fee": args["gasFee"],
        "escrow": catalog.fees.escrow_for(cap),
        "prepaid": False,
        "posted_block": event.block,
        "posted_at": event.timestamp,
        "posted_tx": event.tx_hash,
    }


def _claim(event: Event) -> Values:
    return {
        "id": to_hex(event.args["jobId"]),
        "state": _CLAIMED,
        "provider_id": event.args["provider"],
        "claimed_block": event.block,
        "claimed_at": event.args["claimedAt"],
        "claimed_tx": event.tx_hash,
    }


def _end(event: Event, state: int, cause: int) -> Values:
    return {
        "id": to_hex(event.args["jobId"]),
        "state": state,
        "cause": cause,
        "completion_tok": event.args.get("completionTok"),
        "result_cid": event.args.get("resultCid"),
        "ended_block": event.block,
        "ended_log_index": event.log_index,
        "ended_at": event.timestamp,
        "ended_tx": event.tx_hash,
    }
