"""Withdraws, cancels and reclaims by the wallet's own transactions, with no node."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Call, Contracts
from piecework.chain.rpc.blocks import head_height
from piecework.chain.rpc.client import ChainError, Reverted, Rpc
from piecework.chain.rpc.confirmations import SLOWEST_BLOCK_SECS
from piecework.chain.tx.sender import Sender, Stuck
from piecework.chain.tx.transactions import native_balance
from piecework.client.errors import InsufficientFunds, JobError, JobUnreachable
from piecework.client.funds import require_amount
from piecework.client.patience import Patience, patiently, waits
from piecework.client.verification import Witness
from piecework.nodeapi import OutcomeUnknown, Refused, is_transient
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import Cause
from piecework.protocol.keys import Wallet
from piecework.protocol.wire.discovery import Balances
from piecework.protocol.wire.jobs import Job
from piecework.runtime.tasks import all_of


@contextmanager
def suggesting_direct() -> Iterator[None]:
    """Adds the way around a node to the message of an error that says the node is unavailable."""
    try:
        yield
    except PieceworkError as error:
        cause = error.__cause__ if isinstance(error, JobUnreachable) else error
        if cause is not None and is_transient(cause) and not isinstance(cause, OutcomeUnknown):
            hint = "With --direct (direct=True) your wallet sends this itself, and needs no node."
            error.args = (f"{error} {hint}",)
        raise


class Direct:
    def __init__(
        self, deployment: Deployment, wallet: Wallet, witness: Witness, patience: float
    ) -> None:
        self._chain_id = deployment.chain_id
        self._wallet = wallet
        self._witness = witness
        self._patience = patience
        self._rpc = Rpc.of(deployment)
        self._contracts = Contracts(self._rpc, deployment)
        self._registry = self._contracts.job_registry
        self._decimals: int | None = None
        # Two senders on one key would take the same nonce.
        self._one_at_a_time = asyncio.Lock()

    async def close(self) -> None:
        await self._rpc.aclose()

    async def connect(self) -> int:
        """Checks that the endpoint serves the deployment, and returns the token's decimals."""
        if self._decimals is None:
            await self._contracts.verify()
            self._decimals = await self._contracts.usdc.read("decimals")
        return self._decimals

    async def balances(self) -> Balances:
        """Returns the balances. Only a node knows what open orders need, so that reads as zero."""
        owner = self._wallet.address
        block = await head_height(self._rpc)
        wallet, prepaid, nonce = await all_of(
            [
                self._contracts.usdc.read("balanceOf", owner, block=block),
                self._registry.read("balanceOf", owner, block=block),
                self._registry.read("withdrawalNonce", owner, block=block),
            ]
        )
        return Balances(
            address=owner,
            wallet=wallet,
            prepaid=prepaid,
            wallet_committed=0,
            prepaid_committed=0,
            withdrawal_nonce=nonce,
            as_of_block=block,
        )

    async def withdraw(self, amount: int | None, to: str) -> Balances:
        owner = self._wallet.address
        async with self._one_at_a_time:
            held = await self._registry.read("balanceOf", owner)
            if amount is None and not held:
                raise InsufficientFunds(f"{owner} has no prepaid balance to withdraw.")
            amount = held if amount is None else amount
            require_amount(amount, held, f"The prepaid balance of {owner}", await self.connect())
            await self._send(self._registry.call("withdraw", to, amount))
        try:
            return await patiently(self.balances, self._patience)
        except PieceworkError as error:
            raise PieceworkError(
                f"The withdrawal succeeded, but the new balance cannot be read. {error}"
            ) from error

    async def cancel(self, job_id: str) -> Job:
        return await self._end(job_id, "cancelAsSender", set(Cause) - {Cause.NONE})

    async def reclaim(self, job_id: str) -> Job:
        return await self._end(job_id, "reclaim", {Cause.RECLAIMED})

    async def _end(self, job_id: str, function: str, done: set[Cause]) -> Job:
        """Calls `function`, unless the job has already ended in one of the `done` ways."""
        async with self._one_at_a_time:
            job = await self._witness.job(job_id)
            if job.ended_because in done and await self._witness.ending_lasts(job, bounded=True):
                return job
            try:
                await self._send(self._registry.call(function, job_id))
            except InsufficientFunds as error:
                raise JobError(job_id, f"Job {job_id} is unchanged. {error}") from error
        # Behind a load balancer, the next read may come from before the transaction's block.
        patience = Patience(self._patience)
        while not (job := await self._witness.job(job_id)).state.ended:
            if not await patience.pause():
                raise JobUnreachable(job_id, f"Job {job_id} has not ended after all. Try again.")
        return job

    async def _send(self, call: Call) -> None:
        """Sends one transaction, and waits for its confirmations."""
        sender, key = Sender.one_shot(self._rpc, self._wallet, self._chain_id), "direct"
        waiting, clock = asyncio.timeout(None), asyncio.get_running_loop().time

        def recorded() -> None:
            waits.debug("Waiting for the transaction %s.", sender.tx_hash_of(key))
            waiting.reschedule(clock() + self._patience + SLOWEST_BLOCK_SECS)

        def mined(confirmations: int) -> None:
            waits.debug("Waiting for %d confirmations.", confirmations)
            waiting.reschedule(clock() + self._patience + confirmations * SLOWEST_BLOCK_SECS)

        if not await native_balance(self._rpc, self._wallet.address):
            raise InsufficientFunds(
                f"{self._wallet.address} has none of the chain's native coin, and a direct "
                "transaction pays its own gas. Send it some."
            )
        try:
            async with sender, waiting:
                receipt = await sender.send(call, key, on_recorded=recorded, on_mined=mined)
        except Reverted as revert:
            raise Refused(
                str(revert), status=409, type="invalid_request_error", code=revert.name or "unknown"
            ) from None
        except Stuck as stuck:
            raise OutcomeUnknown(str(stuck)) from None
        except TimeoutError:
            why = sender.paused or sender.held_back
            raise OutcomeUnknown(
                f"The transaction {sender.tx_hash_of(key)} was sent and is not confirmed yet. "
                f"{why or 'Look it up before you repeat it.'}"
            ) from None
        if not receipt.success:
            raise ChainError(
                f"The transaction {receipt.tx_hash} reverted, and cost only its gas. Try again."
            )
