"""Tries one automation in one block, as a keeper would, and sends nothing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from piecework.automation import lines
from piecework.automation.diagnosis import Diagnosis
from piecework.automation.outside_values import Gathered
from piecework.automation.reads import LensReader, ReadQuery, SimulatedBlock
from piecework.automation.revert_reasons import reason_in
from piecework.automation.state import AutomationState
from piecework.automation.verdicts import Action, BlockTime, Verdict, judge, run_of
from piecework.chain.abi.calls import Call
from piecework.chain.abi.codec import AbiCodec
from piecework.chain.errors import Reverted, RpcError, printable
from piecework.chain.rpc.contract import Contract
from piecework.conditions import (
    Condition,
    Definition,
    Evaluator,
    EventLog,
    Missing,
    explain,
    next_due,
)
from piecework.conditions.definition import MAX_GAS
from piecework.conditions.encoding.encoder import with_most_gas
from piecework.protocol.ids import keccak

T = TypeVar("T")


def _codec(*types: str) -> AbiCodec:
    return AbiCodec([{"name": "", "type": each} for each in types])


_CALL_FAILED = _codec("uint256", "bytes")
_PROOF_GAS_PER_BYTE = 100
# The most that a run may use, and room to pass it on, within what a transaction may have.
_AMPLE_GAS = MAX_GAS * 5 // 4
_RUN = keccak(b"run()")[:4]
_RUN_REQUEST = _codec(
    *["uint256"] * 2, *["address"] * 3, *["uint256"] * 5, "bytes", "bytes", "uint256[]"
)
_RUN_OUTCOME = _codec("uint256", "uint256[]", "bytes")
# The registry's refusals that are the job's own fault. Others come of a race with a keeper.
_FAILURES = {"CallFailed", "CheckFailed", "ReadFailed", "RunAborted", "WrongSelector"}


@dataclass(frozen=True, repr=False)
class Trial:
    """One automation in one block. `inputs` are the `gathered` outside values, once signed."""

    registry: Contract
    interpreter: str
    job: AutomationState
    definition: Definition
    block: SimulatedBlock
    now: int
    gathered: Gathered
    inputs: lines.Inputs
    log: EventLog | None = None
    carry: Callable[[Call], Call] | None = None
    """Makes the event trigger's call that carries `execute`."""
    _results: dict[ReadQuery, bytes | None] = field(default_factory=dict)

    def at(self, block: SimulatedBlock, now: int) -> "Trial":
        """Return the same trial at another time, for which no outside value is known."""
        unknown = Gathered(now, dict.fromkeys(self.definition.outside))
        return replace(self, block=block, now=now, gathered=unknown, inputs={}, _results={})

    def showing(self, log: EventLog, carry: Callable[[Call], Call] | None = None) -> "Trial":
        """Return the same trial with a log. The two share their reads."""
        return replace(self, log=log._replace(keeper=self.block.sender), carry=carry)

    @property
    def reads_made(self) -> int:
        return len(self._results)

    def evaluator(self) -> Evaluator:
        at = BlockTime(self.now, self.block.number)
        return run_of(self.job, self.definition, at, self._results, self.gathered, self.log)

    async def computed(self, compute: Callable[[], T]) -> T:
        """Return what an evaluator's method does, after making the reads that it asks for."""
        while True:
            try:
                return compute()
            except Missing as missing:
                if missing.request is None:  # Every outside value was gathered, or has failed.
                    raise
                await self.read(missing.request)

    async def conditions(self) -> list[Condition]:
        run = self.evaluator()
        return await self.computed(lambda: explain(run))

    async def diagnose(self) -> Diagnosis:
        job, definition = self.job, self.definition
        verdict, conditions = await self.verdict(), await self.conditions()
        upcoming = next_due(definition.schedule, job.created_at, job.last_run_at, self.now)
        diagnosis = Diagnosis(False, verdict.reason, conditions, upcoming)
        if verdict.fault not in (None, "InputRefused"):
            diagnosis.failure = verdict.reason
        elif verdict.action is Action.RUN:
            if definition.reward_at(self.block.base_fee) > job.budget:
                diagnosis.reason = lines.BUDGET_TOO_LOW
            else:
                await self._simulate(verdict, diagnosis)
        return diagnosis

    async def verdict(self) -> Verdict:
        about = (self.job, self.definition, self.block.sender)
        at = BlockTime(self.now, self.block.number)
        while True:
            verdict = judge(*about, at, self._results, self.gathered, may_stop=False, log=self.log)
            if verdict.needs_read is None:
                return verdict
            await self.read(verdict.needs_read)

    def call_for(self, verdict: Verdict) -> Call:
        call = lines.call_for(
            self.registry, self.job, replace(verdict, action=Action.RUN), self.inputs
        )
        return self.carry(call) if self.carry else call

    async def read(self, query: ReadQuery) -> bytes | None:
        if query not in self._results:
            results = await LensReader(self.block, self.interpreter).read([query])
            self._results[query] = results[query].data
        return self._results[query]

    @property
    def _gas(self) -> int:
        return lines.simulation_gas(lines.most_gas(self.job, self.definition))

    async def _simulate(self, verdict: Verdict, diagnosis: Diagnosis) -> None:
        """Simulate the run and record the result in `diagnosis`: the chain has the last word."""
        call = self.call_for(verdict)
        try:
            gas = self._gas + (_PROOF_GAS_PER_BYTE * len(call.data) if self.carry else 0)
            result = await self.block.call(call, gas)
        except RpcError as error:
            diagnosis.reason = lines.not_simulated(error)
        except Reverted as revert:
            lacks_gas = revert.name == "CallFailed" and await self._lack_of_gas(verdict)
            diagnosis.reason = lacks_gas or self._refusal(revert)
            diagnosis.failure = diagnosis.reason if revert.name in _FAILURES else None
            diagnosis.due = revert.name in {*_FAILURES, "InputRefused", "AlreadyRanInBlock"}
        else:
            diagnosis.runnable, diagnosis.due, diagnosis.call = True, True, call
            # The event trigger does not pass on the result.
            diagnosis.will_fail = not (self.carry or self.registry.decode_result("execute", result))
            diagnosis.reason = "it can run now"
            if diagnosis.will_fail:
                diagnosis.reason += ", but one of its calls would fail"
                lacks_gas = await self._lack_of_gas(verdict)
                diagnosis.failure = lacks_gas or await self._paid_failure(verdict)

    def _refusal(self, revert: Reverted) -> str:
        if revert.name == "InputRefused" and self.definition.outside:
            signers = dict.fromkeys(
                self.definition.reads[i].signer for i in self.definition.outside
            )
            unsigned = [f"its outside values need the signature of {who}" for who in signers]
            return "; ".join(self.gathered.problems or unsigned)
        if revert.name == "CallFailed":
            with suppress(ValueError):
                failed = self._failed_call(*_CALL_FAILED.decode(revert.data[4:]))
                return f"{failed}, and it waits until that succeeds"
        return lines.explain(revert.message)

    async def _lack_of_gas(self, verdict: Verdict) -> str | None:
        """Name too little gas, which a contract often reports as some other error or as none."""
        try:
            await self._interpret(verdict, with_most_gas(self.job.definition), _AMPLE_GAS)
        except (Reverted, RpcError):
            return None
        return (
            f"its calls run out of their {self.definition.gas:,} gas, and would succeed with a "
            "higher `gas`"
        )

    async def _interpret(self, verdict: Verdict, definition: bytes, gas: int) -> None:
        """Ask the interpreter for a run as the registry does. Raises Reverted if a call fails."""
        job = self.job
        who = (job.id, job.revision, job.owner, job.account, self.block.sender)
        when = (job.created_at, job.last_run_at, job.runs, verdict.due, 0)
        inputs = lines.packed_inputs(verdict, self.inputs)
        request = _RUN_REQUEST.encode([*who, *when, definition, inputs, job.variables])
        await self.block.call(Call(self.interpreter, _RUN + request), gas, self.registry.address)

    async def _paid_failure(self, verdict: Verdict) -> str:
        """Return why a call fails, which `execute` only logs."""
        try:
            with suppress(RpcError):
                await self._interpret(verdict, self.job.definition, self._gas)
        except Reverted as revert:
            with suppress(ValueError):
                outcome, _, data = _RUN_OUTCOME.decode(revert.data)
                return self._failed_call(outcome >> 8 & 255, data)
        return "one of its calls would fail"

    def _failed_call(self, index: int, data: bytes) -> str:
        reason = reason_in(data, self.definition.metadata.errors)
        return f"its call {index + 1} would fail ({printable(reason)})"
