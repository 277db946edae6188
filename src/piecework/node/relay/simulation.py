"""Simulates a batch before it is paid for: which lines would be skipped, and the gas it needs."""

from collections.abc import Sequence
from contextlib import suppress

from piecework.chain.deployment import DeploymentError
from piecework.chain.registries.contracts import Call, Contracts, error_name, simulate
from piecework.chain.rpc.client import ChainUnreachable, Reverted, Rpc, RpcError
from piecework.chain.rpc.clock import check_pending
from piecework.chain.tx.costs import current_prices
from piecework.chain.tx.transactions import estimate_gas
from piecework.node.relay.calls import KINDS, Declined
from piecework.node.relay.gas import GasGuesses
from piecework.node.relay.gas_estimates import MOST_FOR_A_DEPOSIT
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.pending import PendingOp

_APPLIED = bytes(4)


class BatchSimulator:
    def __init__(self, rpc: Rpc, contracts: Contracts, relayer: Outbox, address: str) -> None:
        self._rpc = rpc
        self._contracts = contracts
        self._relayer = relayer
        self._address = address
        self.guesses = GasGuesses()

    async def prepare(self) -> None:
        """Make previews and gas estimates see the next block's time, even just after a start."""
        await check_pending(self._rpc)

    async def guessed_gas(self, tickets: list[PendingOp], call: Call) -> int | None:
        """The gas that such batches have needed, if every line of this one applies within it."""
        if gas := self.guesses.guess(tickets[0].entry.operation.kind, len(tickets)):
            with suppress(Reverted, RpcError):
                if set(await self._preview(tickets, call, gas)) == {_APPLIED}:
                    return gas
        return None

    async def estimated_gas(self, tickets: list[PendingOp], call: Call) -> int:
        gas = await estimate_gas(self._rpc, call, self._address)
        self.guesses.learn(tickets[0].entry.operation.kind, len(tickets), gas)
        return gas

    async def deposit_gas(self, ticket: PendingOp, call: Call) -> int | None:
        """None if its owner's code, which the token runs, may be wasting the relayer's gas."""
        gas, owner = (
            await estimate_gas(self._rpc, call, self._address),
            ticket.entry.operation.args[0],
        )
        is_doubtful = ticket.reverts or gas > MOST_FOR_A_DEPOSIT
        if not is_doubtful or await self._rpc.call("eth_getCode", owner, "latest") == "0x":
            return gas
        prices = await current_prices(self._rpc)
        for_data = prices.of_data(len(call.data)) // prices.per_gas if prices.data_in_gas else 0
        return None if ticket.reverts or gas - for_data > MOST_FOR_A_DEPOSIT else gas

    async def declined(self, tickets: list[PendingOp], call: Call) -> dict[PendingOp, Declined]:
        selectors = await self._preview(tickets, call)
        return {
            ticket: await self._explain(ticket, selector)
            for ticket, selector in zip(tickets, selectors, strict=True)
            if selector != _APPLIED
        }

    async def _preview(
        self, tickets: list[PendingOp], call: Call, gas: int | None = None
    ) -> Sequence[bytes]:
        """For each line, the selector of the error for which it would be skipped."""
        function = KINDS[tickets[0].entry.operation.kind].batch_function
        assert function is not None
        returned = await simulate(self._rpc, call, self._address, gas)
        registry = self._contracts.job_registry
        try:
            selectors: Sequence[bytes] = registry.decode_result(function, returned)
        except DeploymentError:
            # It was there when the node started, so the endpoint has begun to sync anew.
            raise ChainUnreachable("The RPC endpoint does not have the job registry.") from None
        return selectors

    async def _explain(self, ticket: PendingOp, selector: bytes) -> Declined:
        """A preview gives four bytes. For the token's own words, try the line alone."""
        operation = ticket.entry.operation
        alone = None if error_name(selector) else await self._relayer.objection_to(operation)
        return alone or Declined.from_revert(selector)
