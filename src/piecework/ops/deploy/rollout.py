"""Sends each step once, however often it is interrupted.

Every step is in the sender's journal before it is broadcast, under a key that covers its whole
call. So going through the steps again sends only what is missing.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from piecework.chain.deployment import Addresses
from piecework.chain.errors import ChainError, DeploymentError
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.sender import Rejected, Sender
from piecework.ops.deploy.params import DeployParams
from piecework.ops.deploy.plan import StepCost
from piecework.ops.deploy.steps import DeployStep, has_code
from piecework.protocol.ids import from_hex, keccak

CODE_TIMEOUT_SECS = 60.0
_POLL_SECS = 0.25


@dataclass(frozen=True, slots=True)
class MinedStep:
    step: DeployStep
    address: str
    receipt: TxReceipt


def key_of(step: DeployStep) -> str:
    call = from_hex(step.call.to or "") + step.call.data
    return f"{step.name} {keccak(call)[:8].hex()}"


async def names_sent(sender: Sender) -> set[str]:
    keys = await sender.keys()
    return {key.split()[0] for key in keys}


class Rollout:
    def __init__(
        self,
        sender: Sender,
        params: DeployParams,
        plan: Sequence[StepCost],
        report: Callable[[str], None],
    ) -> None:
        self.mined: list[MinedStep] = []
        self._sender = sender
        self._params = params
        self._gas = {step.name: step.gas for step in plan}
        self._report = report
        self._announced: set[str] = set()

    async def run(self) -> Addresses:
        """Send the missing steps, and return once every step is confirmed."""
        while True:
            self.mined = []
            addresses = await self._params.run_steps(self._sender.rpc, self._execute)
            self._report("Waiting for confirmations")
            # A reorg may move a step to another block, or even to another address.
            if all([await self._is_confirmed(mined) for mined in self.mined]):
                return addresses

    async def _execute(self, step: DeployStep) -> str:
        key = key_of(step)
        if key not in self._announced:
            self._announced.add(key)
            verb = "Following" if await self._sender.knows(key) else "Sending"
            self._report(f"{verb} {step.name} ({len(self.mined) + 1} of {len(self._gas)})")
        # An endpoint that lags would estimate a call to an address that is still empty.
        least_gas = self._gas[step.name] if step.call.to else 0
        receipt = await self._outcome(step, self._sender.send(step.call, key, least_gas=least_gas))
        address = step.address_from(receipt)
        await self._wait_for_code(step, address)
        self.mined.append(MinedStep(step, address, receipt))
        return address

    async def _is_confirmed(self, mined: MinedStep) -> bool:
        receipt = await self._outcome(mined.step, self._sender.confirmed(key_of(mined.step)))
        return receipt.block_hash == mined.receipt.block_hash

    async def _outcome(self, step: DeployStep, sending: Awaitable[TxReceipt]) -> TxReceipt:
        """Wait for a receipt. A step that failed is forgotten, so that the next run resends it."""
        task = asyncio.ensure_future(sending)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECS))[0]:
                if why := self._sender.paused or self._sender.held_back:
                    raise ChainError(why)
            receipt = task.result()
        except Rejected:
            await self._sender.forget(key_of(step))
            raise
        finally:
            task.cancel()
        if not receipt.success:
            await self._sender.forget(key_of(step))
            raise ChainError(f"{step.name} was mined in {receipt.tx_hash}, but it reverted.")
        return receipt

    async def _wait_for_code(self, step: DeployStep, address: str) -> None:
        give_up_at = time.monotonic() + CODE_TIMEOUT_SECS
        while not await has_code(self._sender.rpc, address):
            if time.monotonic() >= give_up_at:
                raise DeploymentError(
                    f"{step.name} was mined, and yet there is no code at {address}. The endpoint "
                    "is behind, or this folder was begun on a fork of the chain, which needs "
                    "another --dir."
                )
            await asyncio.sleep(_POLL_SECS)
