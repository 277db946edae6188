"""Works out from each receipt what the relayer has spent on claimed jobs."""

import time
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from piecework.chain.tx.sender import TxReceipt
from piecework.node.relay import job_costs
from piecework.node.relay.job_costs import Costs
from piecework.node.relay.kinds import KINDS
from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.ids import to_hex

_POSTS_REMEMBERED = 100_000


@dataclass(frozen=True)
class JobSpending:
    costs: Costs
    claimed: Sequence[str] = ()

    def record(self, db: Connection) -> None:
        job_costs.add(db, self.costs, self.claimed, int(time.time()))


class JobMeter:
    """Counts a post only once its job is claimed, or free orders could use up the loss limit."""

    def __init__(self) -> None:
        self._posts: OrderedDict[str, Costs] = OrderedDict()

    def measure(
        self, operations: Sequence[Operation], receipt: TxReceipt, skipped: Container[int]
    ) -> JobSpending | None:
        """Return what a successful transaction adds to the cost of claimed jobs, if anything."""
        kind, lines = operations[0].kind, len(operations)
        share = Costs(-(-receipt.gas_used // lines), -(-receipt.fee // lines))
        applied = [operation for line, operation in enumerate(operations) if line not in skipped]
        if kind == "post":
            self._posts.update((operation.job_id or "", share) for operation in applied)
            while len(self._posts) > _POSTS_REMEMBERED:
                self._posts.popitem(last=False)
        elif kind == "claim":
            claimed = [to_hex(operation.args[0]) for operation in applied]
            # A post that an earlier leader sent is taken to have cost as much as its claim.
            posts = [self._posts.pop(job_id, share) for job_id in claimed]
            return JobSpending(job_costs.total(posts + [share] * len(claimed)), claimed)
        elif KINDS[kind].ends_claim:
            return JobSpending(job_costs.total([share] * len(applied)))
        return None
