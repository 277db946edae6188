"""Where the pages get their facts: the index, its summary, and a few rationed calls."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from sqlalchemy import Connection

from piecework.automation.inspection import Diagnosis, Inspector
from piecework.automation.state import AutomationState
from piecework.chain.rpc.client import ChainError, RateLimited
from piecework.chain.tx.transactions import native_balance
from piecework.node.app import Node
from piecework.node.dashboard import summary
from piecework.node.dashboard.limits import CHAIN_WAIT_SECS, CpuBudget, RateLimitedRpc, ReadCache
from piecework.node.dashboard.summary import IndexSummary, IndexTip
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.market import job_queries
from piecework.node.market.job_queries import JobRow, Phase
from piecework.protocol.errors import PieceworkError

P = ParamSpec("P")
T = TypeVar("T")

SAMPLE_EVERY_SECS, PULSES = 1, 300
SAVE_AFTER_STEPS = 2_000
_COUNTING_PATIENCE_SECS = 10
_CALLS_FOR_A_DIAGNOSIS = 50
_SAMPLE_SECS = 20
_PULSES_BETWEEN_COUNTS = 10
_NOBODY = "0x000000000000000000000000000000000000dead"


class SummaryNotReady(PieceworkError):
    """The summary is far behind the index, as it is after a first sync."""


class HealthSample(NamedTuple):
    lag: int
    queued: int


class Gas(NamedTuple):
    transaction: int
    jobs: int

    @property
    def share(self) -> int:
        return -(-self.transaction // self.jobs)


class BlockDiagnosis(NamedTuple):
    diagnosis: Diagnosis
    job: AutomationState
    block: int


class Sources:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.pulses: deque[HealthSample] = deque(maxlen=PULSES)
        self._time = CpuBudget()
        self._summary, self._summarised = IndexSummary(), (IndexTip(), 0)
        self._counting: asyncio.Task[None] | None = None
        self._clock_offset = 0.0

        # Two rations, so that neither kind of page can starve the other.
        self._for_gas = RateLimitedRpc.of(node.deployment)
        self._for_conditions = RateLimitedRpc.of(node.deployment)
        self._gas = ReadCache[Gas](size=4_096)
        self._sample = ReadCache[list[str]](size=1, max_age=_SAMPLE_SECS)
        self._coin = ReadCache[int](size=1, max_age=10)
        self._examined = ReadCache[BlockDiagnosis](size=256, max_age=5)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._counting is not None:
            self._counting.cancel()
            await asyncio.wait([self._counting])
        for part in (self._gas, self._coin, self._examined, self._for_gas, self._for_conditions):
            await part.aclose()

    async def run(self) -> None:
        """Keeps the summary near the tip, so that no visitor has to wait for it."""
        for beat in itertools.count(1):
            await asyncio.sleep(SAMPLE_EVERY_SECS)
            self.pulses.append(self.pulse())
            if beat % _PULSES_BETWEEN_COUNTS == 0 and self.node.follower.status.ready:
                self._count()

    def pulse(self) -> HealthSample:
        return HealthSample(self.node.follower.status.lag, self.node.relayer.queued)

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._time.turn():
            return await self.node.database.search(query, *args, **kwargs)

    async def compute(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._time.turn():
            return await asyncio.to_thread(work, *args, **kwargs)

    async def now(self) -> int:
        """The chain's time. While the chain is away, it runs on from the last reading."""
        if self.node.follower.status.reason != "chain_unreachable":
            with suppress(ChainError, TimeoutError):
                now = await asyncio.wait_for(self.node.clock.now(), CHAIN_WAIT_SECS)
                self._clock_offset = now - time.time()
                return now
        return int(time.time() + self._clock_offset)

    async def summary(self) -> IndexSummary:
        """As of the index's tip, or later. Raises StillCounting."""
        # A count that is under way may have begun before the last block, so another follows it.
        is_under_way = self._counting is not None and not self._counting.done()
        for _ in range(1 + is_under_way):
            counting = self._count()
            await asyncio.wait([counting], timeout=_COUNTING_PATIENCE_SECS)
            if not counting.done():
                raise SummaryNotReady
            counting.result()
        return self._summary

    async def gas(self, row: JobRow, phase: Phase) -> Gas | None:
        block, at, tx_hash = (getattr(row, f"{phase}_{part}") for part in ("block", "at", "tx"))

        async def find() -> Gas:
            mined = await self._for_gas.call("eth_getTransactionReceipt", tx_hash)
            if mined is None:
                raise ChainError("The endpoint has no receipt for the transaction.")
            sharing = await self.read(job_queries.jobs_in_transaction, phase, block, tx_hash)
            return Gas(int(mined["gasUsed"], 16), max(1, sharing))

        return await self._gas.get((phase, block, at, tx_hash), find)

    async def steadied(self, sample: list[str]) -> list[str]:
        """A full sample is kept for a while: on a busy chain each visit would need new receipts."""

        async def find() -> list[str]:
            return sample

        return await self._sample.get(None, find, version=len(sample)) or sample

    async def relayer_coin(self) -> int | None:
        async def find() -> int:
            return await native_balance(self._for_gas, self.node.relayer_address)

        return await self._coin.get(None, find)

    async def examine(self, job: AutomationState) -> BlockDiagnosis | None:
        """It may be from an earlier block, but never from before the job last changed."""
        rpc, block = self._for_conditions, self.node.block

        async def find() -> BlockDiagnosis:
            # Half a diagnosis is worth nothing, and a crowd would spend the ration on halves.
            if not rpc.can_afford(_CALLS_FOR_A_DIAGNOSIS):
                raise RateLimited
            # No host is listed, so no outside value is ever fetched.
            async with Inspector(rpc, self.node.deployment, _NOBODY, hosts=()) as inspector:
                return BlockDiagnosis(await inspector.diagnose(job), job, block)

        examined = await self._examined.get(job.id, find, version=(job, block))
        return examined if examined and examined.job == job else None

    def _count(self) -> asyncio.Task[None]:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._catch_up())
            self._counting.add_done_callback(_overlook_an_outage)
        return self._counting

    async def _catch_up(self) -> None:
        indexer = self.node.indexer
        while (await self.read(summary.tip), indexer.rollbacks) != self._summarised:
            # A block whose logs were incomplete is read again, and keeps its hash.
            rollbacks = indexer.rollbacks
            counted, tip, steps = await self.read(summary.advance)
            is_current = counted.block == tip.block
            if rollbacks == indexer.rollbacks and (steps >= SAVE_AFTER_STEPS or not is_current):
                saved = counted.model_dump_json()
                await self.node.database.write(summary.save, counted.block, saved, tip)
            if is_current:
                self._summary, self._summarised = counted, (tip, rollbacks)
                return


def _overlook_an_outage(counting: asyncio.Task[None]) -> None:
    """Nobody may be waiting for this count, and the next one starts from what was saved."""
    with suppress(asyncio.CancelledError, DatabaseUnavailable):
        counting.result()
