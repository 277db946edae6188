"""The dry run of a definition against the current chain, before it is created."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from piecework.automation.revert_reasons import reason_in
from piecework.chain.abi.artifacts import revert_reason
from piecework.chain.abi.calls import Call
from piecework.chain.errors import Reverted, RpcError, printable
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.next_block import NextBlock
from piecework.chain.tx.policy import INTRINSIC_GAS
from piecework.chain.tx.transactions import native_balance
from piecework.client.automations.call_simulation import (
    CallSimulator,
    SimulatedCalls,
)
from piecework.conditions.calldata import encode_call
from piecework.conditions.definition import Definition, Mode, ResolverKind
from piecework.conditions.encoding.bytecode import walk
from piecework.conditions.errors import Fault, NoLog
from piecework.conditions.evaluator import Context, Evaluator, Missing, ReadRequest
from piecework.conditions.events import EventLog
from piecework.conditions.program import Op
from piecework.conditions.return_data import decode_resolver_result
from piecework.conditions.values import MAX_UINT
from piecework.protocol.ids import ZERO_ADDRESS, to_hex
from piecework.runtime.tasks import all_of

T = TypeVar("T")

# What a call counts as if it cannot be made today: about a swap.
GAS_OF_UNKNOWN_CALL = 150_000
_GAS_FOR_BYTE = 40
# What Chainlink's `cannotExecute` modifier reverts with.
_ONLY_SIMULATED = encode_call("OnlySimulatedBackend()")
_STARTS_AS_TEXT = re.compile(rb"[ -~\s]{4}")


class ResolverFacts(NamedTuple):
    off_chain: bool
    """Its check reverts unless `tx.origin` is zero."""
    selector: bytes | None
    """The selector of the calldata that it returns, if any."""
    says_yes: bool = False


class CallsEstimate(NamedTuple):
    gas: int
    """The gas of the costliest execution, with an assumption for each unmeasured call."""
    measured: bool
    idle: bool
    """Some execution has no work to do."""
    failures: list[str]


class DryRun:
    """Evaluates a definition as if its account had got `funds`. Token zero is native currency."""

    def __init__(
        self,
        rpc: Rpc,
        block: NextBlock,
        definition: Definition,
        context: Context,
        funds: Mapping[str, int],
        outside: Mapping[int, bytes | None] | None = None,
    ) -> None:
        self._funds = funds
        self._rpc = rpc
        self._block = block
        self._definition = definition
        self._results: dict[ReadRequest, bytes | None] = {}
        self._reverts: dict[ReadRequest, bytes] = {}
        self._warned_of: set[str] = set()
        self.start_fault: str | None = None
        # Outside values are the keeper's to fetch.
        self._outside = outside or dict.fromkeys(definition.outside)
        self.evaluator = Evaluator(definition, context, self._results, self._outside)

    def show(self, log: EventLog) -> None:
        context = self.evaluator.context._replace(log=log)
        self.evaluator = Evaluator(self._definition, context, self._results, self._outside)

    async def start(self, kept: dict[bytes, int]) -> None:
        """Give the variables their first values, or those that an update keeps, by key."""
        variables, context = self._definition.variables, self.evaluator.context
        values = [kept.get(variable.key, 0) for variable in variables]
        self.evaluator.context = context._replace(variables=values)
        for index, variable in enumerate(variables):
            if variable.key not in kept:
                try:
                    values[index] = await self.computed(self.evaluator.value, variable.start)
                except Fault as fault:
                    self.start_fault = (
                        f"The `start` of {variable.name} is computed at once, and {fault}."
                    )
                    return

    async def warnings(self) -> list[str]:
        """Return a warning for each read, resolver's check or update that fails today."""
        found = []
        for index, read in enumerate(self._definition.reads):
            # It is taken among the calls, which may be what makes it work.
            if read.fresh and any(term.op is Op.SAVED for term in walk(*read.program)):
                continue
            reverts = len(self._reverts)
            try:
                await self.computed(self.evaluator.read, index)
            except Fault as fault:
                if not _is_for_the_keeper(fault):
                    self._warned_of.add(str(fault))
                    cause = self._with_reason(fault, reverts)
                    found.append(f"Today {cause}. The automation cannot run while it needs that.")
        if self._definition.resolver is not None:
            reverts = len(self._reverts)
            try:
                decode_resolver_result(await self._check())
            except Fault as fault:
                if not _is_for_the_keeper(fault):
                    cause = self._with_reason(fault, reverts)
                    found.append(f"Today {cause}. The automation cannot run while that is so.")
        checks: list[Callable[[], object]] = [self.evaluator.should_stop]
        checks += [partial(self.evaluator.outcome, each) for each in self._definition.outcomes]
        for check in checks:
            try:
                await self.computed(check)
            except Fault as fault:
                # A failing read has its warning above.
                if fault.name not in ("InputRefused", "ReadFailed"):
                    found.append(f"Today {fault}. The automation cannot run while that is so.")
        return list(dict.fromkeys(found))

    def _with_reason(self, fault: Fault, earlier_reverts: int) -> str:
        data = b"".join(list(self._reverts.values())[earlier_reverts:][:1])
        reason = reason_in(data, self._definition.metadata.errors)
        return f"{fault} ({printable(reason)})" if data else str(fault)

    async def resolver_facts(self) -> ResolverFacts:
        try:
            request = await self.computed(self.evaluator.resolver_check)
        except Fault:
            return ResolverFacts(False, None)
        resolver = self._definition.resolver
        is_log_upkeep = self._definition.event and resolver and resolver.kind is ResolverKind.UPKEEP
        on_chain = await self._read(request, request.account)
        if is_log_upkeep and self._reverts.get(request) == _ONLY_SIMULATED:
            return ResolverFacts(True, None)  # Its check may well revert on a made-up log too.
        result = await self._read(request, ZERO_ADDRESS) if on_chain is None else on_chain
        off_chain, says_yes = on_chain is None and result is not None, any((result or b"")[:32])
        return ResolverFacts(off_chain, _selector_in(result), says_yes)

    async def calls(self) -> CallsEstimate:
        """Simulate every execution's calls, whether or not its condition holds."""
        executions = self._definition.executions
        simulators = [await self.simulator() for _ in executions]
        outcomes = await all_of(map(self.outcome, range(len(executions)), simulators))
        failures = [await self._failure(*each) for each in enumerate(outcomes)]
        return CallsEstimate(
            max(outcome.gas + outcome.unmeasured * GAS_OF_UNKNOWN_CALL for outcome in outcomes),
            measured=not any(outcome.unmeasured for outcome in outcomes),
            idle=any(outcome.idle for outcome in outcomes),
            failures=list(filter(None, failures)),
        )

    async def simulator(self) -> CallSimulator:
        """Make every read, and return a simulator for one execution's calls."""
        for index in range(len(self._definition.reads)):
            with suppress(Fault):
                await self.computed(self.evaluator.read, index)
        return CallSimulator(self._rpc, self._block, self.evaluator, self._funds)

    async def outcome(self, execution: int, simulator: CallSimulator) -> SimulatedCalls:
        steps, resolver = self._definition.executions[execution].calls, self._definition.resolver
        if resolver is None:
            return await simulator.of(steps)
        try:
            data = decode_resolver_result(await self._check())
        except Fault:
            return SimulatedCalls(unmeasured=1)
        if data is None:
            return SimulatedCalls(unmeasured=1, idle=True)
        selector = steps[0].template.data[:4]
        if resolver.kind is ResolverKind.UPKEEP:
            padded = data + bytes(-len(data) % 32)
            data = selector + (32).to_bytes(32) + len(data).to_bytes(32) + padded
        elif data[:4] != selector:
            failure = (
                f"the checker asks for the function {to_hex(data[:4])}, and the automation may "
                f"call only {to_hex(selector)}. Give `selector` to change that"
            )
            return SimulatedCalls(unmeasured=1, failure=failure)
        return await simulator.of(steps, data)

    async def _failure(self, execution: int, outcome: SimulatedCalls) -> str | None:
        executions, fault = self._definition.executions, outcome.fault
        today = f"Today, in execution {execution + 1}," if len(executions) > 1 else "Today"
        is_false = False
        if (outcome.failure or fault) and (when := executions[execution].when):
            with suppress(Fault):
                is_false = not await self.computed(self.evaluator.value, when)
        if outcome.failure:
            hint = " Its condition is false today, which may be why." if is_false else ""
            return f"{today} {outcome.failure}.{hint}"
        # Arguments such as `low - held` need to be computable only while the condition holds.
        if not fault or is_false or _is_for_the_keeper(fault) or str(fault) in self._warned_of:
            return None
        return f"{today} a call's arguments cannot be computed: {fault}."

    def _with_funds(self, request: ReadRequest, result: bytes | None) -> bytes | None:
        """Add the funds to a read of the account's balance, since calls often spend just those."""
        account = self.evaluator.context.account
        if request.mode is Mode.BALANCE:
            token = ZERO_ADDRESS if request.target == account else ""
        else:
            is_balance = request.data == encode_call("balanceOf(address)", [account])
            token = request.target if is_balance else ""
        if token not in self._funds or result is None or len(result) != 32:
            return result
        return min(int.from_bytes(result) + self._funds[token], MAX_UINT).to_bytes(32)

    async def _check(self) -> bytes | None:
        request = await self.computed(self.evaluator.resolver_check)
        return await self._read(
            request, ZERO_ADDRESS if self._definition.off_chain else request.account
        )

    async def computed(self, compute: Callable[..., T], *args: object) -> T:
        while True:
            try:
                return compute(*args)
            except Missing as missing:
                request = missing.request
                assert request is not None
                sender = request.account or self.evaluator.context.account
                self._results[request] = self._with_funds(
                    request, await self._read(request, sender)
                )

    async def _read(self, request: ReadRequest, sender: str) -> bytes | None:
        """Make a read directly, since the account that a run uses may not be deployed yet."""
        if request.mode is Mode.BALANCE:
            return (await native_balance(self._rpc, request.target)).to_bytes(32)
        gas = request.gas + INTRINSIC_GAS + _GAS_FOR_BYTE * len(request.data)
        try:
            return await self._block.call(Call(request.target, request.data), gas, sender)
        except Reverted as revert:
            self._reverts[request] = revert.data
            return None
        except RpcError:
            return None


def _is_for_the_keeper(fault: Fault) -> bool:
    """Return whether the fault is the lack of a log or an outside value, which a keeper brings."""
    return isinstance(fault, NoLog) or fault.name == "InputRefused"


def _selector_in(result: bytes | None) -> bytes | None:
    """Return the selector in a checker's result. With false, its bytes may be a message instead."""
    if not result:
        return None
    try:
        data = decode_resolver_result((1).to_bytes(32) + result[32:]) or b""
    except Fault:
        return None
    is_calldata = any(result[:32]) or (len(data) % 32 == 4 and not _may_be_message(data))
    return data[:4] if len(data) >= 4 and is_calldata else None


def _may_be_message(data: bytes) -> bool:
    """Return whether `data` looks like text, text with a packed number, or an `Error(string)`."""
    is_text = b"\0" not in data and data.decode(errors="ignore").encode() == data
    return is_text or bool(_STARTS_AS_TEXT.match(data)) or revert_reason(data) is not None
