"""Diagnoses one automation: why it is not running, or the call that runs it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from piecework.automation import lines
from piecework.automation.fetching import Fetcher
from piecework.automation.outside_values import Gathered, OutsideValues
from piecework.automation.reads import LensReader, ReadQuery
from piecework.automation.state import AutomationState
from piecework.automation.verdicts import Action, BlockTime, format_time, judge, run_of
from piecework.chain.abi.artifacts import revert_reason
from piecework.chain.abi.calls import Call
from piecework.chain.abi.codec import AbiCodec
from piecework.chain.deployment import Deployment
from piecework.chain.errors import Reverted, RpcError
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.next_block import NextBlock, next_block
from piecework.chain.tx.policy import Policy
from piecework.conditions import Condition, decode, explain
from piecework.conditions.definition import Definition
from piecework.conditions.errors import BadDefinition
from piecework.conditions.evaluator import Missing
from piecework.conditions.schedule import next_due
from piecework.keys.wallet import Wallet
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import to_hex

_CALL_FAILED = AbiCodec([{"name": "index", "type": "uint256"}, {"name": "reason", "type": "bytes"}])


class NotRunnable(PieceworkError):
    def __init__(self, job_id: int, reason: str) -> None:
        super().__init__(f"Automation {job_id} cannot run: {reason}.")
        self.reason = reason


@dataclass(slots=True)
class Diagnosis:
    runnable: bool
    reason: str
    """A clause with no capital and no full stop, such as "its condition is false"."""
    conditions: list[Condition] = field(default_factory=list)
    """Each `when` and the `stop_when`, clause by clause, with present values."""
    next_due: int | None = None
    call: Call | None = None
    will_fail: bool = False
    """It can run, and would be paid for, but one of its calls would fail."""


@dataclass(repr=False)
class Inspector:
    """Diagnoses automations. `signer` signs its outside values, fetched from `hosts` alone."""

    rpc: Rpc
    deployment: Deployment
    sender: str
    policy: Policy
    signer: Wallet | None = None
    hosts: Iterable[str] = ()

    def __post_init__(self) -> None:
        self._registry = Contracts(self.rpc, self.deployment).automation_registry
        self._fetcher = Fetcher(self.hosts)

    async def __aenter__(self) -> Self:
        self._interpreter: str = await self._registry.read("interpreter")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._fetcher.aclose()

    async def diagnose(self, job: AutomationState) -> Diagnosis:
        """Diagnose the job as a keeper that it allows would, whoever asks."""
        return await self._inspect(job, for_sender=False)

    async def prepare(self, job: AutomationState) -> Call:
        """Return the call by which the sender runs the job now. Raises NotRunnable."""
        diagnosis = await self._inspect(job, for_sender=True)
        if diagnosis.call is None:
            raise NotRunnable(job.id, diagnosis.reason)
        return diagnosis.call

    async def _inspect(self, job: AutomationState, *, for_sender: bool) -> Diagnosis:
        now = await next_block_time(self.rpc)
        if job.ended:
            return Diagnosis(False, f"it has ended as {job.status.name.lower()}")
        if now > job.expires_at:
            return Diagnosis(False, f"it expired at {format_time(job.expires_at)}")
        try:
            definition = decode(job.definition, job.metadata)
        except BadDefinition as error:
            return Diagnosis(False, lines.unreadable(error))

        allowed = for_sender or self.sender in definition.keepers or not definition.keepers
        keeper = self.sender if allowed else definition.keepers[0]
        block = await next_block(self.rpc, keeper, now, self.policy)
        at = BlockTime(now, block.number)
        signers = {definition.reads[index].signer for index in definition.outside}
        signer = self.signer if self.signer and self.signer.address in signers else None
        outside = OutsideValues(self._fetcher, signer, self.deployment.chain_id, self._interpreter)
        gathered = await outside.gather(definition, at.now)

        results: dict[ReadQuery, bytes | None] = {}
        while True:
            verdict = judge(job, definition, keeper, at, results, gathered, may_stop=False)
            if verdict.needs_read is None:
                break
            await self._ask(block, verdict.needs_read, results)
        conditions = await self._explain(block, job, definition, at, results, gathered)
        upcoming = next_due(definition.schedule, job.created_at, job.last_run_at, at.now)
        diagnosis = Diagnosis(False, verdict.reason, conditions, upcoming)
        if verdict.action is Action.RUN and definition.reward_at(block.base_fee) > job.budget:
            diagnosis.reason = lines.BUDGET_TOO_LOW
        elif verdict.action is Action.RUN:
            call = lines.call_for(self._registry, job, verdict, outside.signed(job, gathered))
            unsigned = [f"its outside values need the signature of {who}" for who in signers]
            gas = lines.simulation_gas(lines.most_gas(job, definition))
            await self._try(block, call, gas, diagnosis, "; ".join(gathered.problems or unsigned))
        return diagnosis

    async def _ask(
        self, block: NextBlock, query: ReadQuery, results: dict[ReadQuery, bytes | None]
    ) -> None:
        results[query] = (await LensReader(block, self._interpreter).read([query]))[query].data

    async def _explain(
        self,
        block: NextBlock,
        job: AutomationState,
        definition: Definition,
        at: BlockTime,
        results: dict[ReadQuery, bytes | None],
        gathered: Gathered,
    ) -> list[Condition]:
        while True:
            try:
                return list(explain(run_of(job, definition, at, results, gathered)))
            except Missing as missing:
                if missing.request is None:  # Every outside value was gathered, or has failed.
                    raise
                await self._ask(block, missing.request, results)

    async def _try(
        self, block: NextBlock, call: Call, gas: int, diagnosis: Diagnosis, about_inputs: str
    ) -> None:
        """Simulate the call and record the result in `diagnosis`: the chain has the last word."""
        try:
            result = await block.call(call, gas)
        except RpcError as error:
            diagnosis.reason = lines.not_simulated(error)
            return
        except Reverted as revert:
            known = about_inputs if revert.name == "InputRefused" else _failed_call(revert)
            diagnosis.reason = known or lines.explain(revert.message)
            return
        diagnosis.runnable, diagnosis.call = True, call
        diagnosis.will_fail = not self._registry.decode_result("execute", result)
        diagnosis.reason = (
            "it can run now" + diagnosis.will_fail * ", but one of its calls would fail"
        )


def _failed_call(revert: Reverted) -> str | None:
    if revert.name != "CallFailed":
        return None
    try:
        index, data = _CALL_FAILED.decode(revert.data[4:])
    except ValueError:
        return None
    cause = ascii(revert_reason(data) or to_hex(data[:36])) if data else "no reason"
    return f"its call {index + 1} would fail with {cause}, and it waits until that succeeds"
