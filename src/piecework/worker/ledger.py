"""What the worker reads from the chain itself, so that it need not take the node's word."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any

from piecework.chain.deployment import Deployment
from piecework.chain.errors import ChainError, DeploymentError
from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.reader import MAX_JOBS_PER_READ, read_confirmed_rows, read_jobs
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.settings import ChainSettings
from piecework.protocol.jobs import Order, State
from piecework.protocol.wire.discovery import ChainInfo
from piecework.runtime.coalesce import READ_LANES, Coalescer


@dataclass(frozen=True)
class Row:
    """A job as the registry holds it."""

    job_id: str
    owner: str
    order: Order
    task_cid: str
    state: State
    provider_id: int
    claimed_at: int


@dataclass(frozen=True)
class Standing:
    """A provider's record, with the dates that its next changes must come after."""

    provider_id: int
    box_key: bytes
    identity_at: int
    capacity_at: int
    asks_at: int
    listed: bool
    capacity: int
    reputation: int


class Ledger:
    def __init__(self, rpc: Rpc, deployment: Deployment) -> None:
        self.rpc = rpc
        self._deployment = deployment
        self.contracts = Contracts(rpc, deployment)
        read = partial(read_jobs, rpc, self.contracts.job_registry)
        self._rows = Coalescer(read, lanes=READ_LANES, max_items=MAX_JOBS_PER_READ)
        confirmations = ChainSettings.from_environment().confirmations
        self._depth = Confirmations(rpc, deployment.chain_id, confirmations)
        deep = partial(read_confirmed_rows, rpc, self.contracts.job_registry, self._depth)
        self._confirmed_rows = Coalescer(deep, lanes=1, max_items=MAX_JOBS_PER_READ)

    async def close(self) -> None:
        await self._confirmed_rows.close()
        await self._rows.close()

    async def check_node(self, info: ChainInfo) -> None:
        """Before anything is signed. Wrong decimals alone would move every price."""
        await self.contracts.verify()
        decimals = await self.contracts.usdc.read("decimals")
        addresses = self._deployment.contracts.model_dump(exclude={"automation_registry"})
        ours = (self._deployment.chain_id, addresses, decimals)
        if (info.chain_id, info.contracts.model_dump(), info.decimals) != ours:
            raise DeploymentError(
                "The node names another chain, other contracts or another token than the "
                "deployment does. Check the deployment's node_url."
            )

    async def standing(self, operator: str) -> Standing | None:
        providers = self.contracts.provider_registry
        provider_id = await providers.read("idOf", operator)
        if provider_id == 0:
            return None
        facts: list[Any] = await asyncio.gather(
            providers.read("boxKeyOf", provider_id),
            providers.read("lastIdentityAt", provider_id),
            providers.read("lastCapacityAt", provider_id),
            self.contracts.ask_registry.read("lastSignedAt", provider_id),
            providers.read("isListed", provider_id),
            self.capacity(provider_id),
            self.reputation(provider_id),
        )
        return Standing(provider_id, *facts)

    async def capacity(self, provider_id: int) -> int:
        return int(await self.contracts.provider_registry.read("effectiveCap", provider_id))

    async def may_claim(self, provider_id: int) -> bool:
        listed = await self.contracts.provider_registry.read("isListed", provider_id)
        return bool(listed and await self.capacity(provider_id))

    async def reputation(self, provider_id: int) -> int:
        return int(await self.contracts.provider_registry.read("reputationOf", provider_id))

    async def tokens(self, operator: str) -> dict[str, int]:
        """In its wallet, and owed to it by the registry."""
        holders = {"wallet": self.contracts.usdc, "registry": self.contracts.job_registry}
        return {place: await each.read("balanceOf", operator) for place, each in holders.items()}

    async def ending_is_confirmed(self, job_id: str) -> bool:
        """For a job that has been seen to end. False if the chain cannot be asked."""
        try:
            if await self._depth.confirmations() == 1:
                return True
            row = await self._confirmed_rows(job_id)
        except ChainError:
            return False
        return row is not None and State(row[4]).ended

    async def job(self, job_id: str) -> Row | None:
        row = await self._rows(job_id)
        found, _, owner, c, state, _, provider_id, designated, model_id, rate_in = row[:10]
        rate_out, units_in, units_out, _, sla_secs, expires_at, claimed_at, task_cid = row[10:18]
        if not found:
            return None
        order = Order(
            c, model_id, sla_secs, rate_in, rate_out, units_in, units_out, designated, expires_at
        )
        location = task_cid.decode(errors="replace")
        return Row(job_id, owner, order, location, State(state), provider_id, claimed_at)
