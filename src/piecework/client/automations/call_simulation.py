"""Simulation of one execution's calls, in order: their gas, or why they fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from piecework.automation.holdings import balance_read, decimals_of, word_in
from piecework.automation.revert_reasons import reason_in, returns_false
from piecework.chain.abi.calls import Call
from piecework.chain.errors import Reverted, RpcError, printable
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.next_block import NextBlock
from piecework.chain.tx.policy import INTRINSIC_GAS
from piecework.chain.tx.transactions import native_balance
from piecework.conditions.calldata import encode_call
from piecework.conditions.definition import CompiledCall, Mode, Shape
from piecework.conditions.errors import Fault
from piecework.conditions.evaluator import Evaluator, Missing, ReadRequest
from piecework.conditions.program import Op, Term, text_word
from piecework.conditions.return_data import pick_value
from piecework.protocol.ids import ZERO_ADDRESS, from_hex, to_hex

_MOST_TOKENS = 32
_GAS_FOR_TARGET = 2_600
_GAS_FOR_VALUE = 34_000
# Static-calls an address with its own calldata, and returns whether that succeeded.
_STATIC_PROBE = "0x365f5f375f5f365f73{target}5afa5f5260205ff3"
# Returns an address's native balance.
_BALANCE_PROBE = "0x73{target}315f5260205ff3"


@dataclass(frozen=True)
class SimulatedCalls:
    gas: int = 0
    """The gas that the calls used, up to the first that could not be measured."""
    unmeasured: int = 0
    """How many calls that leaves out."""
    failure: str | None = None
    """Why a call fails, as a sentence without its end."""
    fault: Fault | None = None
    """Why a call's arguments cannot be computed."""
    idle: bool = False
    """A call succeeds but changes nothing, so its gas says little about a real run."""


@dataclass(frozen=True)
class BalanceChange:
    """What an account holds around a run, in atomic units. Token zero is the native currency."""

    token: str
    decimals: int
    before: int
    after: int


class _Result(NamedTuple):
    ok: bool
    data: bytes
    gas: int = 0
    emitters: tuple[str, ...] = ()
    """The contracts that logged something."""


class _BetweenCalls(Evaluator):
    """An evaluator between calls, which sees earlier calls' results and repeats fresh reads."""

    def __init__(
        self,
        before: Evaluator,
        saved: Mapping[int, int],
        results: Mapping[ReadRequest, bytes | None],
    ) -> None:
        super().__init__(before.definition, before.context, results)
        self._first, self._saved = before, saved

    def read(self, index: int) -> int:
        fresh = self.definition.reads[index].fresh
        return super().read(index) if fresh else self._first.read(index)

    def value(self, term: Term) -> int:
        return self._saved[term.operand] if term.op is Op.SAVED else super().value(term)


class CallSimulator:
    """Simulates calls with the reads that `run` has made, as if the account had got `funds`."""

    def __init__(
        self, rpc: Rpc, block: NextBlock, run: Evaluator, funds: Mapping[str, int]
    ) -> None:
        self._rpc = rpc
        self._block = block
        self._run = run
        self._funds = funds
        self._account = run.context.account
        self.tried: list[Call] = []
        self._made: list[Call] = []
        self._emitters: list[str] = []
        self._saved: dict[int, int] = {}
        self._balance = 0
        self._in_sequence = True
        self._is_funded = True

    async def of(self, steps: Sequence[CompiledCall], data: bytes | None = None) -> SimulatedCalls:
        """Simulate `steps`, up to the first that fails. `data` is a resolver's calldata."""
        self._balance = await native_balance(self._rpc, self._account) + self._funds.get(
            ZERO_ADDRESS, 0
        )
        gas, idle = 0, False
        for index, step in enumerate(steps):
            left = len(steps) - index
            try:
                to, value, *words = [await self._value(term) for term in step.program]
                expected = None if step.expect is None else await self._value(step.expect)
                call = Call(f"0x{to:040x}", data or step.template.fill(words), value)
                self.tried.append(call)
                result = await self._result_of(call)
            except Fault as fault:
                return SimulatedCalls(gas, left, fault=fault, idle=idle)
            except RpcError as error:
                failure = f"cannot be simulated ({printable(error.message)})"
                return SimulatedCalls(gas, left, _failure(index, call, failure), idle=idle)
            if cause := await self._failure_in(call, result) or self._keep(step, result, expected):
                return SimulatedCalls(
                    gas, left, _failure(index, call, cause) + self._caveat(), idle=idle
                )
            # An earlier call whose result is used may be there only to read.
            is_work = left == 1 or step.pick.shape is Shape.NONE
            if is_work and call.data and not (idle or call.value or result.emitters):
                idle = await self._changes_nothing(call)
            # A transaction's base pays for reaching its target and for sending value.
            gas += result.gas - INTRINSIC_GAS + _GAS_FOR_TARGET + _GAS_FOR_VALUE * bool(value)
            self._made.append(call)
            self._emitters += result.emitters
        return SimulatedCalls(gas, idle=idle)

    async def balance_changes(self, tokens: Sequence[str]) -> list[BalanceChange] | None:
        """Return what the calls changed of `tokens`, and of any that they called or that logged.

        None if the endpoint cannot simulate calls in sequence.
        """
        if not self._in_sequence:
            return None
        unchanged = CallSimulator(self._rpc, self._block, self._run, self._funds)
        await unchanged.of([])
        targets = (call.to for call in self._made if call.to and call.data)
        changes = []
        for token in list(dict.fromkeys([*tokens, *targets, *self._emitters]))[:_MOST_TOKENS]:
            request = balance_read(token, self._account)
            before, after = [word_in(await each._fresh_read(request)) for each in (unchanged, self)]
            if before is not None and after is not None and before != after:
                decimals = await decimals_of(token, self._fresh_read)
                changes.append(BalanceChange(token, decimals, before, after))
        return changes

    async def _value(self, term: Term) -> int:
        results: dict[ReadRequest, bytes | None] = {}
        run = _BetweenCalls(self._run, self._saved, results)
        while True:
            try:
                return run.value(term)
            except Missing as missing:
                request = missing.request
                if request is None or request in results:
                    raise Fault("InputRefused", "a value is not known before the run") from None
                results[request] = await self._fresh_read(request)

    async def _fresh_read(self, request: ReadRequest) -> bytes | None:
        try:
            if request.mode is Mode.BALANCE:
                result = await self._probe(_BALANCE_PROBE, request.target)
            else:
                result = await self._result_of(Call(request.target, request.data))
        except RpcError:
            raise Fault("InputRefused", "a fresh read cannot be simulated") from None
        return result.data if result.ok else None

    async def _failure_in(self, call: Call, result: _Result) -> str | None:
        """Return why the account contract would count the call as failed, if it would."""
        if not result.ok:
            if not result.data and self._overdraws(call):
                return f"fails: it sends {call.value} wei, more than {self._account} holds"
            if result.data or not call.data:
                errors = self._run.definition.metadata.errors
                return f"reverts: {printable(reason_in(result.data, errors))}"
            return (
                "reverts with no reason, as a call to a function that the contract lacks does. "
                "Check the function's name and argument types"
            )
        if returns_false(call.data, result.data):
            return "fails: the token returns false"
        is_silent = call.data and not result.data
        if is_silent and await self._rpc.call("eth_getCode", call.to, "latest") == "0x":
            return f"fails: there is no contract at {call.to}"
        return None

    def _keep(self, step: CompiledCall, result: _Result, expected: int | None) -> str | None:
        """Save the call's result, or return what is wrong with it."""
        if step.pick.shape is Shape.NONE:
            return None
        if (value := pick_value(result.data, step.pick)) is None:
            return "fails: it does not return what its `function` says"
        word = self._saved[len(self._made)] = value if isinstance(value, int) else text_word(value)
        return None if expected in (None, word) else "fails: its result is not the `expect`ed one"

    def _overdraws(self, call: Call) -> bool:
        return call.value > max(0, self._balance - sum(made.value for made in self._made))

    def _caveat(self) -> str:
        if not self._in_sequence and (self._made or self._funds):
            return ". This endpoint simulated it alone, without `fund` or the calls before it"
        if not self._is_funded:
            return f". It was simulated without `fund`, which {self._run.context.owner} cannot pay"
        return ""

    async def _changes_nothing(self, call: Call) -> bool:
        """Return whether the call would succeed as a static call too."""
        try:
            result = await self._probe(_STATIC_PROBE, call.to or "", call.data)
        except RpcError:
            return False
        return result.ok and any(result.data)

    async def _probe(self, code: str, target: str, data: bytes = b"") -> _Result:
        """Run `code` as the account, after the calls so far."""
        request = Call(self._account, data).as_request(self._run.context.owner)
        overrides = {self._account: {"code": code.format(target=target[2:])}}
        return await self._after([], {"stateOverrides": overrides, "calls": [request]})

    async def _result_of(self, call: Call) -> _Result:
        if self._in_sequence:
            try:
                return await self._after([call])
            except RpcError:
                # geth rejects the whole request for an overdraft. Others lack eth_simulateV1.
                self._in_sequence = self._overdraws(call)
        if self._overdraws(call):
            return _Result(False, b"")
        request = call.as_request(self._account)
        try:
            data = await self._block.call(call)
            return _Result(True, data, int(await self._rpc.call("eth_estimateGas", request), 16))
        except Reverted as revert:
            return _Result(False, revert.data)

    async def _after(self, calls: Sequence[Call], *later_blocks: Mapping[str, Any]) -> _Result:
        """Return the last result of: the funding, the calls so far, `calls`, `later_blocks`."""
        context = self._run.context
        funding = [
            Call(token, encode_call("transfer(address,uint256)", [self._account, amount]))
            for token, amount in self._funds.items()
            if token != ZERO_ADDRESS
        ]
        block = {
            "blockOverrides": {"time": hex(context.now)},
            "stateOverrides": {self._account: {"balance": hex(self._balance)}},
            "calls": [call.as_request(context.owner) for call in funding]
            + [call.as_request(self._account) for call in (*self._made, *calls)],
        }
        try:
            blocks = await self._simulate(block, *later_blocks)
        except RpcError as error:
            # A block may have been mined since `now` was read, and time must go forward.
            if "time" not in error.message.lower():
                raise
            blocks = await self._simulate(block | {"blockOverrides": {}}, *later_blocks)
        self._is_funded = all(result.ok for result in blocks[0][: len(funding)])
        return blocks[-1][-1]

    async def _simulate(self, *blocks: Mapping[str, Any]) -> list[list[_Result]]:
        try:
            response = await self._rpc.call("eth_simulateV1", {"blockStateCalls": blocks}, "latest")
        except Reverted as revert:
            raise RpcError(3, revert.message) from None
        return [list(map(_result_in, block["calls"])) for block in response]


def _result_in(call: Mapping[str, Any]) -> _Result:
    """Parse a simulated call. geth puts revert data in `error`, and anvil in `returnData`."""
    data = (call.get("error") or {}).get("data") or call["returnData"]
    ok, gas = bool(int(call["status"], 16)), int(call["gasUsed"], 16)
    emitters = tuple(log["address"].lower() for log in call.get("logs") or ())
    return _Result(ok, from_hex(data), gas, emitters)


def _failure(index: int, call: Call, cause: str) -> str:
    function = f"{to_hex(call.data[:4])} at " if call.data else "to "
    return f"call {index + 1} ({function}{call.to}) {cause}"
