"""Withdraws, cancels and reclaims by the wallet's own transactions, with no node."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError, Reverted
from piecework.chain.rpc.blocks import head_height
from piecework.chain.rpc.confirmations import SLOWEST_BLOCK_SECS
from piecework.chain.tx.sender import Sender, Stuck
from piecework.chain.tx.transactions import native_balance
from piecework.client.errors import InsufficientFunds, JobError, JobUnreachable
from piecework.client.funds import balances_after, require_amount
from piecework.client.retries import retry_deadline, waits
from piecework.client.settings import ClientConfig
from piecework.client.verification import NodeVerifier
from piecework.nodeapi import OpRejected, OutcomeUnknown, is_transient
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import Cause
from piecework.protocol.wire.discovery import Balances
from piecework.protocol.wire.jobs import Job
from piecework.runtime.tasks import all_of


@contextmanager
def suggesting_direct() -> Iterator[None]:
    """Add a hint about `--direct` to an error that says the node is unavailable."""
    try:
        yield
    except PieceworkError as error:
        cause = error.__cause__ if isinstance(error, JobUnreachable) else error
        if cause is not None and is_transient(cause) and not isinstance(cause, OutcomeUnknown):
            hint = "With --direct (direct=True) your wallet sends this itself, and needs no node."
            error.args = (f"{error} {hint}",)
        raise


class DirectCalls:
    def __init__(self, config: ClientConfig, verifier: NodeVerifier) -> None:
        self._wallet = config.wallet
        self._policy = config.policy
        self._patience = config.patience
        self._verifier = verifier
        self._chain_id = verifier.reader.deployment.chain_id
        self._rpc = verifier.reader.rpc
        self._contracts = verifier.contracts
        self._registry = self._contracts.job_registry
        self._decimals: int | None = None
        # Two senders on one key would take the same nonce.
        self._one_at_a_time = asyncio.Lock()

    async def connect(self) -> int:
        """Check that the endpoint serves the deployment, and return the token's decimals."""
        if self._decimals is None:
            await self._contracts.verify()
            self._decimals = await self._contracts.usdc.read("decimals")
        return self._decimals

    async def balances(self) -> Balances:
        """Return the balances. Only a node knows what open orders need, so that reads as zero."""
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
        return await balances_after("withdrawal", self.balances, self._patience)

    async def send(self, call: Call) -> None:
        """Send one transaction from the wallet, and wait for its confirmations."""
        async with self._one_at_a_time:
            await self._send(call)

    async def cancel(self, job_id: str) -> Job:
        return await self._end(job_id, "cancelAsSender", set(Cause) - {Cause.NONE})

    async def reclaim(self, job_id: str) -> Job:
        return await self._end(job_id, "reclaim", {Cause.RECLAIMED})

    async def _end(self, job_id: str, function: str, done: set[Cause]) -> Job:
        """Call `function`, unless the job has already ended in one of the `done` ways."""
        async with self._one_at_a_time:
            job = await self._verifier.job(job_id)
            if job.ended_because in done and await self._verifier.await_finality(job, bounded=True):
                return job
            try:
                await self._send(self._registry.call(function, job_id))
            except InsufficientFunds as error:
                raise JobError(job_id, f"Job {job_id} is unchanged. {error}") from error
        # Behind a load balancer, the next read may come from before the transaction's block.
        deadline = retry_deadline(self._patience)
        while not (job := await self._verifier.job(job_id)).state.ended:
            if not await deadline.sleep():
                raise JobUnreachable(job_id, f"Job {job_id} has not ended after all. Try again.")
        return job

    async def _send(self, call: Call) -> None:
        """Send one transaction, and wait for its confirmations."""
        sender = Sender.one_shot(self._rpc, self._wallet, self._chain_id, self._policy)
        key = "direct"
        waiting, clock = asyncio.timeout(None), asyncio.get_running_loop().time

        def recorded() -> None:
            waits.debug("Waiting for the transaction %s.", sender.tx_hash_of(key))
            waiting.reschedule(clock() + self._patience + SLOWEST_BLOCK_SECS)

        def mined(confirmations: int) -> None:
            waits.debug("Waiting for %d confirmations.", confirmations)
            waiting.reschedule(clock() + self._patience + confirmations * SLOWEST_BLOCK_SECS)

        if not await native_balance(self._rpc, self._wallet.address):
            raise InsufficientFunds(
                f"{self._wallet.address} has none of the native currency, and a direct "
                "transaction pays its own gas. Send it some."
            )
        try:
            async with sender, waiting:
                receipt = await sender.send(call, key, on_recorded=recorded, on_mined=mined)
        except Reverted as revert:
            raise OpRejected(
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
