"""Indexes compute jobs."""

from collections.abc import Iterator

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from piecework.chain.abi.events import Event
from piecework.node.blobs import blob_queries
from piecework.node.blobs.blob_queries import RESULTS, Naming
from piecework.node.blobs.tables import blobs
from piecework.node.db.bulk import execute_many
from piecework.node.indexer.handlers.base import BlockRange, Handler, Values
from piecework.node.market import totals
from piecework.node.market.tables import jobs
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.protocol.ids import to_hex
from piecework.protocol.jobs import MAX_EXPIRY, Cause, State
from piecework.protocol.money import Fees, price

# As plain numbers, which the database's driver takes much sooner than an enum's members.
_OPEN, _CLAIMED, _SETTLED, _CANCELLED = map(int, State)
_BY_SETTLING = int(Cause.SETTLED)
_CLAIM_COLUMNS = ("provider_id", "claimed_block", "claimed_at", "claimed_tx")
_END_COLUMNS = (
    *("cause", "completion_tok", "result_cid"),
    *("ended_block", "ended_log_index", "ended_at", "ended_tx"),
)
_ONLY_POSTED = dict.fromkeys(_CLAIM_COLUMNS + _END_COLUMNS)
_LAST_BLOCK = 2**63 - 1
_POST = insert(jobs)
_STEP = update(jobs).where(jobs.c.job_id == bindparam("id"))
_ANY_BLOB = select(blobs.c.keep_until).limit(1)


class JobHandler(Handler):
    EVENTS = tuple(
        ("job_registry", name) for name in ("Posted", "Prepaid", "Claimed", "Settled", "Ended")
    )

    def __init__(self, blocks: BlockRange) -> None:
        super().__init__(blocks)
        self._events: list[Event] = []
        self._posts: dict[str, Values] = {}
        self._claims: list[Values] = []
        self._ends: list[Values] = []
        self._claimed: list[str] = []

    def handle(self, event: Event) -> None:
        self._events.append(event)
        job_id = to_hex(event.args["jobId"])
        match event.name:
            case "Posted":
                self._posts[job_id] = _post(job_id, event, self.blocks.catalog.fees)
                self.blocks.models_with_new_jobs.add(event.args["modelId"])
            case "Prepaid":
                self._posts[job_id]["prepaid"] = True
            case "Claimed":
                self._claimed.append(job_id)
                _claim(self._row_for(job_id, self._claims), event)
            case "Settled":
                _end(self._row_for(job_id, self._ends), event, _SETTLED, _BY_SETTLING)
            case "Ended":
                _end(self._row_for(job_id, self._ends), event, _CANCELLED, event.args["cause"])

    def write(self, db: Connection) -> None:
        if not self._events:
            return
        execute_many(db, _STEP, self._claims)
        execute_many(db, _STEP, self._ends)
        execute_many(db, _POST, list(self._posts.values()))
        sponsored_gas_queries.repay(db, self._claimed)
        if counted := next((each for each in self._events if each.name != "Claimed"), None):
            totals.count_blocks(db, counted.block, self.blocks.last_block)
        # A node that is catching up from empty holds no blob, and is spared two look-ups a job.
        if db.scalar(_ANY_BLOB) is not None and (namings := list(self._namings())):
            blob_queries.name(db, namings)

    @staticmethod
    def roll_back(db: Connection, block: int) -> None:
        totals.count_blocks(db, block + 1, _LAST_BLOCK, sign=-1)
        db.execute(delete(jobs).where(jobs.c.posted_block > block))
        # With both ends of a range, SQLite takes it for narrow and uses its index.
        ended = jobs.c.ended_block.between(block + 1, _LAST_BLOCK)
        claimed = jobs.c.claimed_block.between(block + 1, _LAST_BLOCK)
        unended = dict.fromkeys(_END_COLUMNS)
        db.execute(
            update(jobs).where(ended, jobs.c.claimed_block <= block),
            unended | {"state": State.CLAIMED},
        )
        db.execute(
            update(jobs).where(ended | claimed),
            _ONLY_POSTED | {"state": State.OPEN},
        )

    def _row_for(self, job_id: str, updates: list[Values]) -> Values:
        """Return where a job's step goes. One that is posted in these blocks is written once."""
        self.blocks.changed_jobs.append(job_id)
        if (row := self._posts.get(job_id)) is None:
            updates.append(row := {"id": job_id})
        return row

    def _namings(self) -> Iterator[Naming]:
        until = self.blocks.retain_until
        for event in self._events:
            args = event.args
            if event.name == "Posted":
                yield Naming(args["taskCid"], args["owner"], until + MAX_EXPIRY + args["slaSecs"])
            elif event.name == "Settled":
                yield Naming(args["resultCid"], RESULTS, until)


def _post(job_id: str, event: Event, fees: Fees) -> Values:
    args = event.args
    cap = price(args["rateIn"], args["unitsIn"], args["rateOut"], args["unitsOut"])
    return {
        **_ONLY_POSTED,
        "job_id": job_id,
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
        "fee_bps": fees.fee_bps,
        "gas_fee": args["gasFee"],
        "escrow": fees.escrow_for(cap),
        "prepaid": False,
        "posted_block": event.block,
        "posted_at": event.timestamp,
        "posted_tx": event.tx_hash,
    }


def _claim(row: Values, event: Event) -> None:
    row["state"] = _CLAIMED
    row["provider_id"] = event.args["provider"]
    row["claimed_block"] = event.block
    row["claimed_at"] = event.args["claimedAt"]
    row["claimed_tx"] = event.tx_hash


def _end(row: Values, event: Event, state: int, cause: int) -> None:
    row["state"] = state
    row["cause"] = cause
    row["completion_tok"] = event.args.get("completionTok")
    row["result_cid"] = event.args.get("resultCid")
    row["ended_block"] = event.block
    row["ended_log_index"] = event.log_index
    row["ended_at"] = event.timestamp
    row["ended_tx"] = event.tx_hash
