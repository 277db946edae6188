"""Reads compute jobs and providers from the registries, many jobs to a request."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from piecework.chain.abi.calls import creation
from piecework.chain.abi.codec import AbiCodec
from piecework.chain.deployment import Deployment
from piecework.chain.errors import ChainError, DeploymentError, RateLimited, Reverted
from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.views import JobView, ProviderView
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.rpc.contract import Contract
from piecework.chain.rpc.simulation import simulate
from piecework.protocol.ids import ZERO_ADDRESS, to_hex
from piecework.runtime.coalesce import READ_CONCURRENCY, Coalescer
from piecework.runtime.tasks import all_of

MAX_JOBS_PER_READ = 64

_ROWS = AbiCodec([{"name": "rows", "type": "bytes[]"}])


class RegistryReader:
    """Reads the chain directly, for callers that do not trust the node.

    Concurrent reads of jobs share a request. `confirmations` is `ChainSettings.confirmations`.
    """

    def __init__(self, rpc: Rpc, deployment: Deployment, confirmations: int | None) -> None:
        self.rpc = rpc
        self.deployment = deployment
        self.contracts = Contracts(rpc, deployment)
        self.finality = Confirmations(rpc, deployment.chain_id, confirmations)
        registry = self.contracts.job_registry
        latest = partial(read_jobs, rpc, registry)
        confirmed = partial(read_confirmed_rows, rpc, registry, self.finality)
        self._latest = Coalescer(latest, concurrency=READ_CONCURRENCY, max_items=MAX_JOBS_PER_READ)
        self._confirmed = Coalescer(confirmed, concurrency=1, max_items=MAX_JOBS_PER_READ)

    async def close(self) -> None:
        """Stop reading. The RPC client stays open."""
        await self._confirmed.close()
        await self._latest.close()

    async def job(self, job_id: str) -> JobView:
        """Return a job in the latest block. An unknown one has `found` false."""
        return await self._latest(job_id)

    async def confirmed_job(self, job_id: str) -> JobView | None:
        """Return a job in the newest confirmed block, or None if the registry is younger."""
        return await self._confirmed(job_id)

    async def pending_job(self, job_id: str) -> JobView:
        """Return a job in the next block. On an idle chain, only that shows an expiry."""
        registry = self.contracts.job_registry
        result = await simulate(self.rpc, registry.call("getJob", job_id), ZERO_ADDRESS)
        return JobView(*registry.decode_result("getJob", result))

    async def provider(self, operator: str) -> ProviderView | None:
        """Return the provider that `operator` runs, or None if it is not registered."""
        read = self.contracts.provider_registry.read
        if (provider_id := await read("idOf", operator)) == 0:
            return None
        fields: list[Any] = await all_of(
            [
                read("boxKeyOf", provider_id),
                read("lastIdentityAt", provider_id),
                read("lastCapacityAt", provider_id),
                self.contracts.ask_registry.read("lastSignedAt", provider_id),
                read("isListed", provider_id),
                read("effectiveCap", provider_id),
                read("reputationOf", provider_id),
            ]
        )
        return ProviderView(provider_id, *fields)

    async def model_names(self, only: int | None = None) -> dict[int, str]:
        """Return model names by id, from the logs. Empty if the endpoint rejects the range."""
        registry = self.contracts.provider_registry
        topics = [registry.topic("ModelRegistered")]
        query = {
            "address": registry.address,
            "topics": topics if only is None else [*topics, to_hex(only.to_bytes(32))],
            "fromBlock": hex(self.deployment.deployed_block),
            "toBlock": "latest",
        }
        try:
            logs = await self.rpc.call("eth_getLogs", query)
        except ChainError:
            return {}
        events = filter(None, map(self.contracts.decode, logs or ()))
        return {event.args["modelId"]: event.args["name"] for event in events}


async def read_jobs(
    rpc: Rpc, registry: Contract, job_ids: Sequence[str], block: int | None = None
) -> list[JobView]:
    """Return, as of `block` or the latest, up to `MAX_JOBS_PER_READ` jobs."""
    tag = "latest" if block is None else hex(block)
    rows = await _by_lens(rpc, registry, job_ids, tag) if len(job_ids) > 1 else ()
    if len(rows) == len(job_ids):
        return [JobView(*registry.decode_result("getJob", row)) for row in rows]
    # One goes first, so that an endpoint that is down is not sent all the others.
    read = partial(registry.read, "getJob", block=tag)
    first = await all_of(map(read, job_ids[:1]))
    return [JobView(*row) for row in first + await all_of(map(read, job_ids[1:]))]


async def read_confirmed_rows(
    rpc: Rpc, registry: Contract, finality: Confirmations, job_ids: Sequence[str]
) -> list[JobView | None]:
    """Return jobs as of the newest confirmed block, or None if the registry is younger."""
    try:
        return [*await read_jobs(rpc, registry, job_ids, await finality.height())]
    except DeploymentError:
        return [None] * len(job_ids)


async def _by_lens(
    rpc: Rpc, registry: Contract, job_ids: Sequence[str], tag: str
) -> Sequence[bytes]:
    """Read all jobs in one call. Return nothing if the endpoint cannot run the lens."""
    lens = creation("JobLens", registry.address, job_ids)
    try:
        await rpc.call("eth_call", lens.as_request(ZERO_ADDRESS), tag)
    except Reverted as revert:
        with suppress(ValueError):
            rows: Sequence[bytes] = _ROWS.decode(revert.data)[0]
            return rows
    except RateLimited:
        raise
    except ChainError:
        pass
    return ()
