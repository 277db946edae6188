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
from piecework.ops.deploy.plan import Line
from piecework.ops.deploy.steps import Step, lay_out
from piecework.ops.deploy.terms import Terms
from piecework.protocol.ids import from_hex, keccak

CODE_PATIENCE = 60.0
_LOOK_EVERY = 0.25


@dataclass(frozen=True, slots=True)
class Taken:
    step: Step
    address: str
    receipt: TxReceipt


def key_of(step: Step) -> str:
    call = from_hex(step.call.to or "") + step.call.data
    return f"{step.name} {keccak(call)[:8].hex()}"


async def names_sent(sender: Sender) -> set[str]:
    keys = await sender.keys()
    return {key.split()[0] for key in keys}


class Rollout:
    def __init__(
        self, sender: Sender, terms: Terms, plan: Sequence[Line], say: Callable[[str], None]
    ) -> None:
        self.taken: list[Taken] = []
        self._sender = sender
        self._terms = terms
        self._gas = {line.name: line.gas for line in plan}
        self._say = say
        self._announced: set[str] = set()

    async def run(self) -> Addresses:
        """Returns once every step has its confirmations."""
        terms = self._terms
        while True:
            self.taken = []
            roles = (terms.deployer, terms.token, terms.curation, terms.treasury)
            addresses = await lay_out(self._sender.rpc, self._take, *roles)
            self._say("Waiting for confirmations")
            # A reorg may move a step to another block, or even to another address.
            if all([await self._stands(taken) for taken in self.taken]):
                return addresses

    async def _take(self, step: Step) -> str:
        key = key_of(step)
        if key not in self._announced:
            self._announced.add(key)
            verb = "Following" if await self._sender.knows(key) else "Sending"
            self._say(f"{verb} {step.name} ({len(self.taken) + 1} of {len(self._gas)})")
        # An endpoint that lags would estimate a call to an address that is still empty.
        least_gas = self._gas[step.name] if step.call.to else 0
        receipt = await self._outcome(step, self._sender.send(step.call, key, least_gas=least_gas))
        address = step.address_from(receipt)
        await self._wait_for_code(step, address)
        self.taken.append(Taken(step, address, receipt))
        return address

    async def _stands(self, taken: Taken) -> bool:
        receipt = await self._outcome(taken.step, self._sender.confirmed(key_of(taken.step)))
        return receipt.block_hash == taken.receipt.block_hash

    async def _outcome(self, step: Step, sending: Awaitable[TxReceipt]) -> TxReceipt:
        """A step that failed for good is forgotten, so that the next run sends it afresh."""
        task = asyncio.ensure_future(sending)
        try:
            while not (await asyncio.wait([task], timeout=_LOOK_EVERY))[0]:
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

    async def _wait_for_code(self, step: Step, address: str) -> None:
        give_up_at = time.monotonic() + CODE_PATIENCE
        while await self._sender.rpc.call("eth_getCode", address, "latest") == "0x":
            if time.monotonic() >= give_up_at:
                raise DeploymentError(
                    f"{step.name} was mined, and yet there is no code at {address}. The endpoint "
                    "is behind, or this folder was begun on a fork of the chain, which needs "
                    "another --dir."
                )
            await asyncio.sleep(_LOOK_EVERY)
