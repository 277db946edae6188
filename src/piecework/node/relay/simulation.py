"""Simulates operations before they are paid for: which would revert, and the gas they need."""

from collections.abc import Sequence
from contextlib import suppress

from piecework.chain.abi.artifacts import error_name
from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainUnreachable, DeploymentError, Reverted, RpcError
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import check_pending
from piecework.chain.rpc.simulation import simulate
from piecework.chain.tx.costs import current_prices
from piecework.chain.tx.policy import MAX_TRANSACTION_GAS, Policy
from piecework.chain.tx.transactions import estimate_gas
from piecework.node.relay.calls import call_for
from piecework.node.relay.gas_estimates import wallet_of
from piecework.node.relay.kinds import KINDS
from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.outcomes import OpReverted
from piecework.node.relay.pending import PendingOp

_APPLIED = bytes(4)
_HEADROOM_PERCENT = 10
# From this size up, a line's share of the batch's fixed gas hardly changes.
_LARGE_BATCH_LINES = 16


class BatchSimulator:
    def __init__(self, rpc: Rpc, policy: Policy, contracts: Contracts, sender: str) -> None:
        self._rpc = rpc
        self._policy = policy
        self._contracts = contracts
        self._sender = sender
        # A batch's fixed gas is shared by its lines, so only batches of like size are compared.
        self._gas_per_line: dict[tuple[str, int], int] = {}

    async def prepare(self) -> None:
        """Make simulations and gas estimates see the next block's time, even just after a start."""
        await check_pending(self._rpc)

    async def revert_of(self, operation: Operation) -> OpReverted | None:
        """Return why the operation would revert, if it were sent alone now."""
        await self.prepare()
        try:
            await simulate(self._rpc, call_for(self._contracts, [operation]), self._sender)
        except Reverted as revert:
            return OpReverted.from_revert(revert.data, revert.message)
        return None

    async def reverting(self, ops: list[PendingOp], call: Call) -> dict[PendingOp, OpReverted]:
        """Return the lines that the batch would skip, and why."""
        skipped = {}
        for op, selector in zip(ops, await self._selectors(ops, call), strict=True):
            if selector != _APPLIED:
                # A batch gives only four bytes. For the token's own message, try the line alone.
                alone = None if error_name(selector) else await self.revert_of(op.operation)
                skipped[op] = alone or OpReverted.from_revert(selector)
        return skipped

    async def cached_gas(self, ops: list[PendingOp], call: Call) -> int | None:
        """Return the gas that like batches have needed, if every line applies within it.

        This saves an estimate, for which an endpoint runs the call many times over.
        """
        if each := self._gas_per_line.get((ops[0].operation.kind, _size_class(len(ops)))):
            gas = min(each * len(ops) * (100 + _HEADROOM_PERCENT) // 100, MAX_TRANSACTION_GAS)
            with suppress(Reverted, RpcError):
                if set(await self._selectors(ops, call, gas)) == {_APPLIED}:
                    return gas
        return None

    async def estimated_gas(self, ops: list[PendingOp], call: Call) -> int:
        gas = await estimate_gas(self._rpc, call, self._sender)
        self.remember_gas(ops[0].operation.kind, len(ops), gas)
        return gas

    def remember_gas(self, kind: str, lines: int, gas: int) -> None:
        self._gas_per_line[kind, _size_class(lines)] = -(-gas // lines)

    async def deposit_gas(self, op: PendingOp, call: Call, limit: int) -> int | None:
        """Return the gas, or None if the owner's code, which the token runs, may be griefing."""
        gas, owner = await estimate_gas(self._rpc, call, self._sender), wallet_of(op.operation)
        is_suspect = op.reverts or gas > limit
        if not is_suspect or await self._rpc.call("eth_getCode", owner, "latest") == "0x":
            return gas
        prices = await current_prices(self._rpc, self._policy)
        for_data = prices.of_data(len(call.data)) // prices.per_gas if prices.data_in_gas else 0
        return None if op.reverts or gas - for_data > limit else gas

    async def _selectors(
        self, ops: list[PendingOp], call: Call, gas: int | None = None
    ) -> Sequence[bytes]:
        """Return, for each line, the selector of the error for which it would be skipped."""
        kind = KINDS[ops[0].operation.kind]
        returned = await simulate(self._rpc, call, self._sender, gas)
        contract = getattr(self._contracts, kind.contract)
        try:
            selectors: Sequence[bytes] = contract.decode_result(kind.batch_function, returned)
        except DeploymentError:
            # It was there when the node started, so the endpoint has begun to sync anew.
            name = kind.contract.replace("_", " ")
            raise ChainUnreachable(f"The RPC endpoint does not have the {name}.") from None
        return selectors


def _size_class(lines: int) -> int:
    return min(lines, _LARGE_BATCH_LINES).bit_length()
