"""Calls that see what a transaction in the next block would: its time, number and gas price."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product
from typing import NamedTuple, TypeVar

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError, RateLimited, RpcError, parsing
from piecework.chain.rpc.blocks import BlockHeader, get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.simulation import in_next_block
from piecework.chain.tx.costs import current_fees, effective_gas_price, transaction_gas
from piecework.chain.tx.policy import MAX_TRANSACTION_GAS, GasFees, Policy
from piecework.chain.tx.transactions import estimate_gas
from piecework.protocol.ids import ZERO_ADDRESS, from_hex, to_hex

Item = TypeVar("Item")
Result = TypeVar("Result")

# Creation code that returns four words. The sender's address goes between its halves.
_PROBE_START = bytes.fromhex(
    "425f52"  # TIMESTAMP
    "43602052"  # NUMBER
    "48604052"  # BASEFEE
    "73"  # PUSH20
)
_PROBE_END = bytes.fromhex(
    "31606052"  # BALANCE
    "60805ff3"  # RETURN
)
# Code that forwards its calldata to the address between its halves, and returns the gas used.
_METER_START = bytes.fromhex(
    "365f5f37"  # CALLDATACOPY
    "5a"  # GAS
    "5f5f365f5f73"  # The arguments of CALL, up to PUSH20
)
_METER_END = bytes.fromhex(
    "5af1602b57"  # CALL, and JUMPI past the revert
    "3d5f5f3e3d5ffd"  # REVERT with the callee's data
    "5b5a90035f5260205ff3"  # RETURN the difference in GAS
)
_ABOVE_ANY_BASE_FEE = 10**18
# Most endpoints lower a call's gas to their cap, and some reject the call instead.
_GAS_DIVISORS = (1, 2, 4, 8)
# No endpoint's responses to two requests in a row are this many blocks apart.
_UNRELATED_HEIGHTS = 256


class _Overrides(Enum):
    """What an endpoint lets an `eth_call` override, from the most to the least."""

    BLOCK_AND_STATE = auto()
    STATE = auto()
    NONE = auto()


class _Probed(NamedTuple):
    """What the EVM saw in the endpoint's pending block, and the call that the endpoint took."""

    time: int
    number: int
    base_fee: int
    balance: int
    gas: int
    overrides: _Overrides


@dataclass(frozen=True, slots=True)
class NextBlock:
    """One sender's view of the next block. Get it from `next_block`, and again after each block."""

    sender: str
    head: BlockHeader
    _rpc: Rpc
    _now: int
    _fees: GasFees
    _probed: _Probed

    @property
    def time(self) -> int:
        """The earlier of our time and the pending block's, since either may run ahead."""
        has_pending = self._probed.time > self.head.timestamp
        time = min(self._now, self._probed.time) if has_pending else self._now
        return max(time, self.head.timestamp)

    @property
    def number(self) -> int:
        """`block.number`, which on Arbitrum is the parent chain's height."""
        return self._probed.number + self._has_only_latest

    @property
    def counts_parent_blocks(self) -> bool:
        """Whether `number` is another chain's height, as this chain's latest block recorded it."""
        return abs(self._probed.number - self.head.number) > _UNRELATED_HEIGHTS

    @property
    def base_fee(self) -> int:
        # Hardhat shows every call a base fee of zero.
        return self._probed.base_fee or self.head.base_fee

    @property
    def _has_only_latest(self) -> bool:
        return self._probed.number == self.head.number

    async def call(
        self, call: Call, gas: int = MAX_TRANSACTION_GAS, origin: str | None = None
    ) -> bytes:
        """Return what `call` would, sent by `origin` or else the sender. Raises Reverted."""
        return await self._call(call, gas, origin or self.sender, {})

    async def gas_used(self, call: Call, gas: int, code: dict[str, bytes]) -> int:
        """Return the gas of the sender's transaction, before refunds. Raises Reverted.

        Without state overrides this is an estimate, which also counts gas that must only be left.
        With them, `code` replaces that of other addresses.
        """
        if self._probed.overrides is not _Overrides.NONE:
            code = code | {self.sender: _METER_START + from_hex(call.to or "") + _METER_END}
            if used := await self._call(Call(self.sender, call.data), gas, self.sender, code):
                return transaction_gas(call.data, int.from_bytes(used))
        await self.call(call, gas)
        return await estimate_gas(self._rpc, call, self.sender)

    async def _call(self, call: Call, gas: int, origin: str, code: dict[str, bytes]) -> bytes:
        gas = min(gas, self._probed.gas)
        request = call.as_request(origin) | {"gas": hex(gas)}
        price = effective_gas_price(self._fees, self.base_fee)
        # No contract can see the fee cap. A low one asks little of the balance, which one can.
        fees = GasFees(price + self.base_fee // 4, price - self._probed.base_fee)
        needed = gas * fees.max_fee + call.value
        balance = self._probed.balance if origin == self.sender else 0
        if self._probed.overrides is not _Overrides.NONE or balance >= needed:
            request |= _fee_fields(fees)

        block = {"time": hex(self.time)}
        if self._has_only_latest:
            block["number"] = hex(self.number)
        state = {address: {"code": to_hex(each)} for address, each in code.items()}
        state.setdefault(origin, {})["balance"] = hex(max(balance, needed))
        overrides = _parameters(self._probed.overrides, state, block)
        return from_hex(await in_next_block(self._rpc, "eth_call", request, *overrides))


async def next_block(rpc: Rpc, sender: str, now: int, policy: Policy) -> NextBlock:
    """Ask the EVM about the next block, whose time `now` is by `next_block_time`.

    Gas is priced as a sender with `policy` would price it.
    """
    head = await get_header(rpc)
    fees = await current_fees(rpc, head.base_fee, policy)
    probed = await _probe(rpc, sender, min(MAX_TRANSACTION_GAS, head.gas_limit))
    return NextBlock(sender, head, rpc, now, fees, probed)


async def bisecting(
    request: Callable[[Sequence[Item]], Awaitable[list[Result]]],
    items: Sequence[Item],
    failed: Callable[[ChainError], Result],
) -> list[Result]:
    """Return `request(items)`, split as far as the endpoint's size, gas and time limits require.

    An item that fails alone gets `failed(error)`. If `request` returns results for only the first
    of its items, so does this. Endpoints share no wording for their limits, so a failure counts as
    one whenever the same request with no items succeeds. That request's error is raised.
    """
    # A lone item is tried twice, in case the endpoint failed by chance.
    for _ in range(2 if len(items) == 1 else 1):
        try:
            return await request(items)
        except RateLimited:
            raise
        except ChainError as error:
            failure = error
        await request([])
    if len(items) == 1:
        return [failed(failure)]
    half = len(items) // 2
    first = await bisecting(request, items[:half], failed)
    return first + await bisecting(request, items[half:], failed) if len(first) == half else first


async def _probe(rpc: Rpc, sender: str, most_gas: int) -> _Probed:
    """Run the probe with the most gas, and then the most overrides, that the endpoint accepts."""
    probe = Call(None, _PROBE_START + from_hex(sender) + _PROBE_END)
    for divisor, overrides in product(_GAS_DIVISORS, _Overrides):
        gas = most_gas // divisor
        request = probe.as_request(ZERO_ADDRESS) | {"gas": hex(gas)}
        if overrides is not _Overrides.NONE:
            request |= _fee_fields(GasFees(_ABOVE_ANY_BASE_FEE, 0))
        state = {ZERO_ADDRESS: {"balance": hex(gas * _ABOVE_ANY_BASE_FEE)}}
        parameters = _parameters(overrides, state, {})
        try:
            result = await in_next_block(rpc, "eth_call", request, *parameters)
        except RpcError as error:
            failure = error
            continue
        with parsing("a call's result"):
            time, number, base_fee, balance = (
                int(result[at : at + 64], 16) for at in range(2, len(result), 64)
            )
        return _Probed(time, number, base_fee, balance, gas, overrides)
    raise failure


def _fee_fields(fees: GasFees) -> dict[str, str]:
    """Return a call's fees. Without them, geth and reth use a base fee and a gas price of zero."""
    return {"maxFeePerGas": hex(fees.max_fee), "maxPriorityFeePerGas": hex(fees.tip)}


def _parameters(
    overrides: _Overrides, state: dict[str, dict[str, str]], block: dict[str, str]
) -> list[object]:
    """Return an `eth_call`'s overrides. With fee fields, its origin must cover the gas."""
    if overrides is _Overrides.NONE:
        return []
    return [state] if overrides is _Overrides.STATE else [state, block]
