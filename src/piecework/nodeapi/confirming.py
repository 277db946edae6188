"""Checks a node's "no" against the contracts, before a program gives up because of it."""

from collections.abc import Collection

from piecework.chain.registries.contracts import Contracts
from piecework.nodeapi.client import NodeClient
from piecework.nodeapi.errors import NodeBehind
from piecework.nodeapi.http import retrying
from piecework.protocol.wire.discovery import Model, Models
from piecework.runtime.tasks import all_of


async def confirmed_models(link: NodeClient, contracts: Contracts) -> list[Model]:
    """Returns the node's models, once the chain shows that none is missing or wrongly disabled."""
    registry = contracts.provider_registry

    async def attempt() -> list[Model]:
        count = await registry.read("nextModelId") - 1
        models = (await link.get("/v1/models", Models)).data
        if len(models) < count:
            raise NodeBehind(f"it lists {len(models)} of the {count} models")
        disabled = [model.vorq.model_id for model in models[:count] if not model.vorq.enabled]
        if any(await all_of(registry.read("modelEnabled", each) for each in disabled)):
            raise NodeBehind("it lists an enabled model as disabled")
        return models

    return await retrying(attempt)


async def confirmed_slas(
    link: NodeClient, contracts: Contracts, wanted: Collection[int]
) -> list[int]:
    """Returns the node's SLAs, once the chain shows that none of `wanted` is wrongly missing."""

    async def attempt() -> list[int]:
        allowed = (await link.refresh()).allowed_slas
        for sla in wanted:
            if sla not in allowed and await contracts.job_registry.read("allowedSla", sla):
                raise NodeBehind(f"it does not know that an SLA of {sla} s is allowed")
        return allowed

    return await retrying(attempt)
