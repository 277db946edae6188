"""What the node says, checked against the chain itself."""

import asyncio
from functools import partial
from typing import NamedTuple

from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts, simulate
from piecework.chain.registries.reader import MAX_ROWS, read_confirmed_rows, read_rows
from piecework.chain.rpc.blocks import head_height
from piecework.chain.rpc.client import ChainError, ChainUnreachable, Rpc, RpcError
from piecework.chain.rpc.confirmations import SLOWEST_BLOCK_SECS, Confirmations
from piecework.chain.settings import ChainSettings
from piecework.client.errors import ResultRejected, UnknownJob
from piecework.client.patience import Patience, waits
from piecework.nodeapi import BadAnswer
from piecework.protocol.ids import ZERO_ADDRESS, to_hex
from piecework.protocol.jobs import Cause, State
from piecework.protocol.money import Fees, price
from piecework.protocol.wire.discovery import ChainInfo
from piecework.protocol.wire.jobs import Job
from piecework.protocol.wire.orders import Candidate
from piecework.runtime.coalesce import READ_LANES, Coalescer

CONFIRMATION_POLL_SECS = 1.0


class _Row(NamedTuple):
    """What `getJob` returns, under the names that the node uses."""

    found: bool
    job_id: bytes
    owner: str
    c: bytes
    state: int
    ended_because: int
    provider_id: int
    designated: int
    model_id: int
    rate_in: int
    rate_out: int
    units_in: int
    units_out: int
    completion_tok: int
    sla_secs: int
    expires_at: int
    claimed_at: int
    task_cid: bytes
    result_cid: bytes
    gas_fee: int

    def first_difference(self, job: Job) -> str | None:
        for name in self._fields[2:]:
            recorded = getattr(self, name)
            if name.endswith("_cid"):
                recorded = recorded.decode(errors="replace") or None
            if recorded != getattr(job, name):
                return name
        return None


async def model_names(rpc: Rpc, deployment: Deployment, only: int | None = None) -> dict[int, str]:
    """Names by id, from the logs. Empty if the endpoint will not search that many blocks."""
    contracts = Contracts(rpc, deployment)
    topics = [contracts.provider_registry.topic("ModelRegistered")]
    search = {
        "address": contracts.provider_registry.address,
        "topics": topics if only is None else [*topics, to_hex(only.to_bytes(32))],
        "fromBlock": hex(deployment.deployed_block),
        "toBlock": "latest",
    }
    try:
        logs = await rpc.call("eth_getLogs", search)
    except ChainError:
        return {}
    events = filter(None, map(contracts.decode, logs or ()))
    return {event.args["modelId"]: event.args["name"] for event in events}


class Witness:
    def __init__(self, deployment: Deployment, patience: float) -> None:
        self._deployment = deployment
        self._patience = patience
        self._rpc = Rpc.of(deployment)
        self.contracts = Contracts(self._rpc, deployment)
        read = partial(read_rows, self._rpc, self.contracts.job_registry)
        self._rows = Coalescer(read, lanes=READ_LANES, max_items=MAX_ROWS)
        confirmations = ChainSettings.from_environment().confirmations
        self._depth = Confirmations(self._rpc, deployment.chain_id, confirmations)
        deep = partial(read_confirmed_rows, self._rpc, self.contracts.job_registry, self._depth)
        self._confirmed_rows = Coalescer(deep, lanes=1, max_items=MAX_ROWS)

    async def close(self) -> None:
        await self._confirmed_rows.close()
        await self._rows.close()
        await self._rpc.aclose()

    async def check_node(self, info: ChainInfo) -> None:
        """The node chooses what we sign for, and what an amount means, unless this holds."""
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
        """A name is only logged, so it goes unchecked if the endpoint will not search its logs."""
        names = await model_names(self._rpc, self._deployment, model_id)
        if names.get(model_id, name) != name:
            raise BadAnswer(
                f"The node says that model {model_id} is {name!r}, and on chain it is "
                f"{names[model_id]!r}. Use another node."
            )

    async def fault_in(self, candidate: Candidate, model_id: int, sla: int) -> str | None:
        """What the chain contradicts in a candidate, if anything."""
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
        """Returns the job from the registry alone, without what only logs or a node can tell."""
        row = _Row(*await self._rows(job_id))
        if not row.found:
            raise UnknownJob(
                job_id, f"The chain has no job {job_id}. Check the id and the deployment."
            )
        escrow, fee_bps, prepaid = await self.contracts.job_registry.read("escrowOf", job_id)
        charge = 0
        if row.ended_because == Cause.SETTLED:
            charge = price(row.rate_in, row.units_in, row.rate_out, row.completion_tok)
        derived = {
            "job_id": job_id,
            "state": State(row.state),
            "ended_because": Cause(row.ended_because),
            "task_cid": row.task_cid.decode(errors="replace"),
            "result_cid": row.result_cid.decode(errors="replace") or None,
            "escrow": escrow,
            "fee_bps": fee_bps,
            "prepaid": prepaid,
            "charge": charge,
            "fee": Fees(fee_bps, row.gas_fee).fee_on(charge),
        }
        unknown = dict.fromkeys(("model", "fail_code", "fail_detail"))
        return Job.model_validate(
            row._asdict() | derived | unknown | {"posted_block": 0, "posted_at": 0}
        )

    async def check_ending(self, job: Job, as_of_block: int) -> None:
        """Anyone can seal a result to a public key. Only the chain says which is the job's."""
        patience = Patience(self._patience)
        caught_up = False
        while True:
            row = await self._row_of(job)
            difference = row.first_difference(job)
            if difference is None:
                return
            # An expiry needs no block, so the node's clock may just be ahead of the endpoint's.
            expiring = job.ended_because is Cause.EXPIRED and row.state == State.OPEN
            if caught_up and not expiring:
                break
            caught_up = await head_height(self._rpc) >= as_of_block
            if (expiring or not caught_up) and not await patience.pause():
                break
        raise ResultRejected(
            job.job_id,
            f"The node and the chain disagree on the {difference} of job {job.job_id}. "
            "Ask again later, or through another node.",
        )

    async def ending_lasts(self, job: Job, *, bounded: bool) -> bool:
        """Wait until an ending without a result is confirmed. False if a reorg undoes it.

        Whoever hears of such an ending may order again, and would pay twice if the job came back.
        A result is good whatever becomes of its block, so it is not held up. A `bounded` wait
        gives up on a chain that has stopped.
        """
        if job.ended_because is Cause.SETTLED or (blocks := await self._depth.confirmations()) == 1:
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
            row = await self._confirmed_rows(job.job_id)
            if row is not None and _Row(*row).first_difference(job) is None:
                return True
            if (await self._row_of(job)).first_difference(job) is not None:
                return False
            # An order that expires on an idle chain shows in no block, and needs none.
            if job.ended_because is Cause.EXPIRED and await self._depth.covers_the_head():
                return True
            waits.debug("Waiting for the chain to confirm that a job has ended without a result.")
            await asyncio.sleep(CONFIRMATION_POLL_SECS)

    async def _row_of(self, job: Job) -> _Row:
        registry = self.contracts.job_registry
        if job.ended_because is not Cause.EXPIRED:
            return _Row(*await self._rows(job.job_id))
        # On an idle chain the latest block may be from before the expiry.
        answer = await simulate(self._rpc, registry.call("getJob", job.job_id), ZERO_ADDRESS)
        return _Row(*registry.decode_result("getJob", answer))
