"""Verifies what the node says against the chain itself."""

import asyncio

from piecework.chain.deployment import Deployment
from piecework.chain.errors import ChainError, ChainUnreachable, RpcError
from piecework.chain.registries.reader import RegistryReader
from piecework.chain.registries.views import JobView
from piecework.chain.rpc.blocks import head_height
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import SLOWEST_BLOCK_SECS
from piecework.client.errors import ResultRejected, UnknownJob
from piecework.client.retries import retry_deadline, waits
from piecework.nodeapi import BadAnswer
from piecework.protocol.jobs import Cause, State
from piecework.protocol.money import Fees, price
from piecework.protocol.wire.discovery import ChainInfo
from piecework.protocol.wire.jobs import Job
from piecework.protocol.wire.orders import Candidate

CONFIRMATION_POLL_SECS = 1.0


class NodeVerifier:
    """Checks a node's claims through the client's own RPC endpoint."""

    def __init__(self, deployment: Deployment, confirmations: int | None, patience: float) -> None:
        self.reader = RegistryReader(Rpc.of(deployment), deployment, confirmations)
        self.contracts = self.reader.contracts
        self._deployment = deployment
        self._patience = patience

    async def close(self) -> None:
        await self.reader.close()
        await self.reader.rpc.aclose()

    async def check_node(self, info: ChainInfo) -> None:
        """Check the node's contracts and decimals, which decide what the wallet signs."""
        reported = {"chain_id": info.chain_id, **dict(info.contracts)}
        expected = {"chain_id": self._deployment.chain_id, **dict(self._deployment.contracts)}
        for name, value in reported.items():
            if value != expected[name]:
                raise BadAnswer(
                    f"The node's {name} is {value}, and the deployment's is {expected[name]}. "
                    "Use a node that serves this deployment."
                )
        await self.contracts.verify()
        decimals = await self.contracts.usdc.read("decimals")
        if info.decimals != decimals:
            raise BadAnswer(
                f"The node says that the token has {info.decimals} decimals, and it has "
                f"{decimals}. Use another node."
            )

    async def check_model(self, name: str, model_id: int) -> None:
        """Check a model's id. Its name is only logged, so this passes if logs cannot be read."""
        names = await self.reader.model_names(model_id)
        if names.get(model_id, name) != name:
            raise BadAnswer(
                f"The node says that model {model_id} is {name!r}, and on chain it is "
                f"{names[model_id]!r}. Use another node."
            )

    async def find_mismatch(self, candidate: Candidate, model_id: int, sla: int) -> str | None:
        """Return what the chain contradicts in a candidate, if anything."""
        providers, provider_id = self.contracts.provider_registry, candidate.provider_id
        if not 0 < provider_id < await providers.read("nextProviderId"):
            return "registration"
        box_key, listed, allowed, ask = await asyncio.gather(
            providers.read("boxKeyOf", provider_id),
            providers.read("isListed", provider_id),
            providers.read("modelAllowed", provider_id, model_id),
            self.contracts.ask_registry.read("getQuote", provider_id, model_id, sla),
        )
        if box_key != candidate.box_key:
            return "box key"
        if not (listed and allowed):
            return "listing"
        return None if ask == (candidate.rate_in, candidate.rate_out) else "price"

    async def job(self, job_id: str) -> Job:
        """Return the job from the registry alone, without what only logs or a node can tell."""
        view = await self.reader.job(job_id)
        if not view.found:
            raise UnknownJob(
                job_id, f"The chain has no job {job_id}. Check the id and the deployment."
            )
        escrow, fee_bps, prepaid = await self.contracts.job_registry.read("escrowOf", job_id)
        charge = 0
        if view.ended_because == Cause.SETTLED:
            charge = price(view.rate_in, view.units_in, view.rate_out, view.completion_tok)
        derived = {
            "job_id": job_id,
            "state": State(view.state),
            "ended_because": Cause(view.ended_because),
            "task_cid": view.task_cid.decode(errors="replace"),
            "result_cid": view.result_cid.decode(errors="replace") or None,
            "escrow": escrow,
            "fee_bps": fee_bps,
            "prepaid": prepaid,
            "charge": charge,
            "fee": Fees(fee_bps, view.gas_fee).fee_on(charge),
        }
        unknown = dict.fromkeys(("model", "fail_code", "fail_detail"))
        return Job.model_validate(
            view._asdict() | derived | unknown | {"posted_block": 0, "posted_at": 0}
        )

    async def check_ending(self, job: Job, as_of_block: int) -> None:
        """Check an ended job against the registry, since anyone can seal a result to our key."""
        deadline = retry_deadline(self._patience)
        caught_up = False
        while True:
            view = await self._view_of(job)
            difference = _first_difference(view, job)
            if difference is None:
                return
            # An expiry needs no block, so the node's clock may just be ahead of the endpoint's.
            expiring = job.ended_because is Cause.EXPIRED and view.state == State.OPEN
            if caught_up and not expiring:
                break
            caught_up = await head_height(self.reader.rpc) >= as_of_block
            if (expiring or not caught_up) and not await deadline.sleep():
                break
        raise ResultRejected(
            job.job_id,
            f"The node and the chain disagree on the {difference} of job {job.job_id}. "
            "Ask again later, or through another node.",
        )

    async def await_finality(self, job: Job, *, bounded: bool) -> bool:
        """Wait until an ending without a result is confirmed. False if a reorg undoes it.

        Whoever hears of such an ending may order again, and would pay twice if the job came back.
        A result is good whatever becomes of its block, so it is not held up. A `bounded` wait
        gives up on a chain that has stopped.
        """
        finality = self.reader.finality
        if job.ended_because is Cause.SETTLED or (blocks := await finality.confirmations()) == 1:
            return True
        allowed = self._patience + blocks * SLOWEST_BLOCK_SECS
        try:
            async with asyncio.timeout(allowed if bounded else None):
                return await self._until_confirmed(job)
        except TimeoutError:
            raise ChainError(
                f"Its ending has not had {blocks} confirmations in {allowed:g} s. Ask again "
                "before you order the same work."
            ) from None
        except RpcError as error:
            # A node that lags, or is in the middle of a reorg, lacks the block for a moment.
            raise ChainUnreachable(f"Its ending cannot be confirmed. {error}") from None

    async def _until_confirmed(self, job: Job) -> bool:
        while True:
            view = await self.reader.confirmed_job(job.job_id)
            if view is not None and _first_difference(view, job) is None:
                return True
            if _first_difference(await self._view_of(job), job) is not None:
                return False
            # An order that expires on an idle chain shows in no block, and needs none.
            if job.ended_because is Cause.EXPIRED and await self.reader.finality.covers_the_head():
                return True
            waits.debug("Waiting for the chain to confirm that a job has ended without a result.")
            await asyncio.sleep(CONFIRMATION_POLL_SECS)

    async def _view_of(self, job: Job) -> JobView:
        # On an idle chain the latest block may be from before the expiry.
        read = self.reader.pending_job if job.ended_because is Cause.EXPIRED else self.reader.job
        return await read(job.job_id)


def _first_difference(view: JobView, job: Job) -> str | None:
    for name in view._fields[2:]:
        recorded = getattr(view, name)
        if name.endswith("_cid"):
            recorded = recorded.decode(errors="replace") or None
        if recorded != getattr(job, name):
            return name
    return None
