"""Where the pages get their facts: the index, its summary, and a few rate-limited RPC calls."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from sqlalchemy import Connection

from piecework.automation.inspection import Diagnosis, Inspector
from piecework.automation.state import AutomationState, RunRecord
from piecework.chain.deployment import Deployment
from piecework.chain.errors import ChainError, RateLimited
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.clock import ChainClock
from piecework.chain.tx.policy import Policy
from piecework.chain.tx.transactions import native_balance
from piecework.node.automations.health_monitor import HealthMonitor
from piecework.node.catalog import ProviderEntry
from piecework.node.cluster.sync_status import SyncStatus
from piecework.node.dashboard import node_health, summary
from piecework.node.dashboard.automation_money import AutomationMoney, read_money
from piecework.node.dashboard.limits import CHAIN_WAIT_SECS, CpuBudget, RateLimitedRpc, SharedReads
from piecework.node.dashboard.summary import IndexSummary, IndexTip
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.node.index_view import IndexView
from piecework.node.market.leases import OfferLeases
from piecework.node.market.receipts import GasShare, JobTransaction, gas_of
from piecework.protocol.errors import PieceworkError
from piecework.protocol.wire.channels import ProviderChannels
from piecework.protocol.wire.discovery import Readiness

P = ParamSpec("P")
T = TypeVar("T")

SAMPLE_EVERY_SECS, SAMPLES = 1, 300
SAVE_AFTER_STEPS = 2_000
SUMMARY_WAIT_SECS = 10
MONEY_MAX_AGE_SECS = 10
_CALLS_FOR_A_DIAGNOSIS = 50
_SAMPLE_SECS = 20
_SAMPLES_BETWEEN_COUNTS = 10
_NOBODY = "0x000000000000000000000000000000000000dead"


class SummaryNotReady(PieceworkError):
    """The summary is far behind the index, as it is after a first sync."""


class HealthSample(NamedTuple):
    lag: int
    queued: int


class TokenBalances(NamedTuple):
    wallet: int
    prepaid: int
    block: int


class BlockDiagnosis(NamedTuple):
    diagnosis: Diagnosis
    job: AutomationState
    block: int


class Sources:
    def __init__(
        self,
        deployment: Deployment,
        decimals: int,
        relayer_addresses: Sequence[str],
        database: Database,
        index: IndexView,
        sync: SyncStatus,
        clock: ChainClock,
        policy: Policy,
        queued: Callable[[], int],
        readiness: Callable[[], Readiness],
        automation_health: HealthMonitor,
        explorer_url: str | None,
        leases: OfferLeases,
        channels_of: Callable[[ProviderEntry], ProviderChannels | None],
    ) -> None:
        self.deployment = deployment
        self.decimals = decimals
        self.relayer_addresses = relayer_addresses
        self.explorer_url = explorer_url and explorer_url.rstrip("/")
        self.automation_health = automation_health
        self.leases = leases
        self.channels_of = channels_of
        self.index = index
        self.sync = sync
        self._database = database
        self._clock = clock
        self._policy = policy
        self._queued = queued
        self._readiness = readiness
        self.samples: deque[HealthSample] = deque(maxlen=SAMPLES)
        self._cpu = CpuBudget()
        self._summary, self._summarised = IndexSummary(), (IndexTip(), 0)
        self._counting: asyncio.Task[None] | None = None
        self._clock_offset = 0.0
        self._chain_answers = True

        # A rate limit each, so that no kind of page can starve another.
        self._for_gas = RateLimitedRpc.of(deployment)
        self._for_conditions = RateLimitedRpc.of(deployment)
        self._for_wallets = RateLimitedRpc.of(deployment)
        self._wallet_contracts = Contracts(self._for_wallets, deployment)
        self._wallets = SharedReads[TokenBalances](size=1_024, max_age=60)
        self._gas = SharedReads[GasShare](size=4_096)
        self._sample = SharedReads[list[str]](size=1, max_age=_SAMPLE_SECS)
        self._balance = SharedReads[int](size=1, max_age=10)
        self._diagnoses = SharedReads[BlockDiagnosis](size=256, max_age=5)
        self._money = SharedReads[AutomationMoney](size=256, max_age=MONEY_MAX_AGE_SECS)
        self._log_transactions = SharedReads[str | None](size=4_096)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._counting is not None:
            self._counting.cancel()
            await asyncio.wait([self._counting])
        for part in (
            self._gas,
            self._balance,
            self._diagnoses,
            self._money,
            self._log_transactions,
            self._wallets,
            self._for_wallets,
            self._for_gas,
            self._for_conditions,
        ):
            await part.aclose()

    async def run(self) -> None:
        """Sample health, and keep the summary near the tip so that no visitor waits for it."""
        for tick in itertools.count(1):
            await asyncio.sleep(SAMPLE_EVERY_SECS)
            self.samples.append(self.sample_health())
            if tick % _SAMPLES_BETWEEN_COUNTS == 0 and self.sync.status.ready:
                self._count()

    def notices(self) -> list[node_health.Notice]:
        return node_health.notices(self._readiness(), chain_answers=self._chain_answers)

    def sample_health(self) -> HealthSample:
        return HealthSample(self.sync.status.lag, self._queued())

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._cpu.turn():
            return await self._database.search(query, *args, **kwargs)

    async def compute(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._cpu.turn():
            return await asyncio.to_thread(work, *args, **kwargs)

    async def now(self) -> int:
        """Return the chain's time. In an outage it runs on from the last reading."""
        if self.sync.status.reason != "chain_unreachable":
            with suppress(ChainError, TimeoutError):
                now = await asyncio.wait_for(self._clock.now(), CHAIN_WAIT_SECS)
                self._clock_offset = now - time.time()
                self._chain_answers = True
                return now
            self._chain_answers = False
        return int(time.time() + self._clock_offset)

    async def summary(self) -> IndexSummary:
        """Return the summary as of the index's tip or later, or raise SummaryNotReady."""
        # A count that is under way may have begun before the last block, so another follows it.
        is_under_way = self._counting is not None and not self._counting.done()
        for _ in range(1 + is_under_way):
            counting = self._count()
            await asyncio.wait([counting], timeout=SUMMARY_WAIT_SECS)
            if not counting.done():
                raise SummaryNotReady
            counting.result()
        return self._summary

    async def gas(self, tx: JobTransaction) -> GasShare | None:
        return await self._gas.get(tx, lambda: gas_of(tx, self._for_gas, self.read))

    async def stable_sample(self, sample: list[str]) -> list[str]:
        """Return a recent sample of this size. On a busy chain each would need new receipts."""

        async def find() -> list[str]:
            return sample

        return await self._sample.get(None, find, version=len(sample)) or sample

    async def relayer_balance(self) -> int | None:
        async def find() -> int:
            return sum([await native_balance(self._for_gas, key) for key in self.relayer_addresses])

        return await self._balance.get(None, find)

    async def balances(self, owner: str) -> TokenBalances | None:
        """Return a wallet's balances at the index's block, or else at an earlier one."""
        contracts, block = self._wallet_contracts, self.index.block

        async def find() -> TokenBalances:
            wallet = await contracts.usdc.read("balanceOf", owner, block=block)
            prepaid = await contracts.job_registry.read("balanceOf", owner, block=block)
            return TokenBalances(wallet, prepaid, block)

        return await self._wallets.get(owner, find, version=(block, self.index.rollbacks))

    async def diagnose(self, job: AutomationState) -> BlockDiagnosis | None:
        """Return a diagnosis, perhaps of an earlier block but never of an earlier state."""
        rpc, block = self._for_conditions, self.index.block

        async def find() -> BlockDiagnosis:
            # Half a diagnosis is worth nothing, and a crowd would spend the rate limit on halves.
            if not rpc.can_afford(_CALLS_FOR_A_DIAGNOSIS):
                raise RateLimited
            # No host is listed, so no outside value is ever fetched.
            async with Inspector(
                rpc, self.deployment, _NOBODY, self._policy, hosts=()
            ) as inspector:
                return BlockDiagnosis(await inspector.diagnose(job), job, block)

        diagnosed = await self._diagnoses.get(job.id, find, version=(job, block))
        return diagnosed if diagnosed and diagnosed.job == job else None

    async def money_of(self, job: AutomationState) -> AutomationMoney | None:
        """Return a recent reading, but none from before the automation's last change."""

        async def find() -> AutomationMoney:
            if not self._for_conditions.can_afford(_CALLS_FOR_A_DIAGNOSIS):
                raise RateLimited
            return await read_money(self._for_conditions, self.deployment, self.decimals, job)

        return await self._money.get((job.id, job.revision, job.runs, job.ended), find)

    async def log_transaction(self, run: RunRecord) -> str | None:
        """Return the hash of the transaction that emitted a run's log, which no event names."""
        if (log := run.log) is None:
            return None

        async def find() -> str | None:
            place = (hex(log.block), hex(log.tx_index))
            found = await self._for_gas.call("eth_getTransactionByBlockNumberAndIndex", *place)
            return str(found["hash"]) if found else None

        return await self._log_transactions.get((run.tx_hash, log), find)

    def _count(self) -> asyncio.Task[None]:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._catch_up())
            self._counting.add_done_callback(_ignore_outage)
        return self._counting

    async def _catch_up(self) -> None:
        while (await self.read(summary.tip), self.index.rollbacks) != self._summarised:
            # A block whose logs were incomplete is read again, and keeps its hash.
            rollbacks = self.index.rollbacks
            counted, tip, steps = await self.read(summary.advance)
            is_current = counted.block == tip.block
            if rollbacks == self.index.rollbacks and (steps >= SAVE_AFTER_STEPS or not is_current):
                saved = counted.model_dump_json()
                await self._database.write(summary.save, counted.block, saved, tip)
            if is_current:
                self._summary, self._summarised = counted, (tip, rollbacks)
                return


def _ignore_outage(counting: asyncio.Task[None]) -> None:
    """Swallow an outage: nobody may await this count, and the next starts from the saved one."""
    with suppress(asyncio.CancelledError, DatabaseUnavailable):
        counting.result()
