"""Indexes compute jobs."""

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
        self._posts: list[Values] = []
        self._claims: list[Values] = []
        self._ends: list[Values] = []
        self._blobs: list[Naming] = []

    def handle(self, event: Event) -> None:
        args, blocks = event.args, self.blocks
        match event.name:
            case "Posted":
                self._posts.append(_post(event, blocks.catalog.fees))
                blocks.models_with_new_jobs.add(args["modelId"])
                until = blocks.retain_until + MAX_EXPIRY + args["slaSecs"]
                self._blobs.append(Naming(args["taskCid"], args["owner"], until))
            case "Prepaid":
                self._posts[-1]["prepaid"] = True
            case "Claimed":
                self._add_step(self._claims, _claim(event))
            case "Settled":
                self._add_step(self._ends, _end(event, _SETTLED, _BY_SETTLING))
                self._blobs.append(Naming(args["resultCid"], RESULTS, blocks.retain_until))
            case "Ended":
                self._add_step(self._ends, _end(event, _CANCELLED, args["cause"]))

    def write(self, db: Connection) -> None:
        # A job that is posted in these blocks is written once, with its later steps in place.
        new = {post["job_id"]: _ONLY_POSTED | post for post in self._posts}
        for steps in (self._claims, self._ends):
            for step in steps:
                if step["id"] in new:
                    new[step["id"]].update(step)
            execute_many(db, _STEP, [step for step in steps if step["id"] not in new])
        execute_many(db, _POST, list(new.values()))

        sponsored_gas_queries.repay(db, [claim["id"] for claim in self._claims])
        counted = [post["posted_block"] for post in self._posts[:1]]
        counted += [end["ended_block"] for end in self._ends[:1]]
        if counted:
            totals.count_blocks(db, min(counted), self.blocks.last_block)
        # A node that is catching up from empty holds no blob, and is spared two look-ups a job.
        if self._blobs and db.scalar(_ANY_BLOB) is not None:
            blob_queries.name(db, self._blobs)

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

    def _add_step(self, steps: list[Values], step: Values) -> None:
        steps.append(step)
        self.blocks.changed_jobs.append(step["id"])


def _post(event: Event, fees: Fees) -> Values:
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
        "fee_bps": fees.fee_bps,
        "gas_fee": args["gasFee"],
        "escrow": fees.escrow_for(cap),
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
