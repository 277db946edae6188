"""Checks against the contracts that a model or an SLA is really missing, as the node says."""

from collections.abc import Collection

from piecework.chain.registries.contracts import Contracts
from piecework.nodeapi.client import NodeClient
from piecework.nodeapi.errors import NodeBehind
from piecework.nodeapi.retries import retrying
from piecework.protocol.wire.discovery import Model, Models
from piecework.runtime.tasks import all_of


async def confirmed_models(node: NodeClient, contracts: Contracts) -> list[Model]:
    """Return the node's models, once the chain shows that none is missing or wrongly disabled."""
    registry = contracts.provider_registry

    async def attempt() -> list[Model]:
        count = await registry.read("nextModelId") - 1
        models = (await node.get("/v1/models", Models)).data
        if len(models) < count:
            raise NodeBehind(f"it lists {len(models)} of the {count} models")
        disabled = [model.vorq.model_id for model in models[:count] if not model.vorq.enabled]
        if any(await all_of(registry.read("modelEnabled", each) for each in disabled)):
            raise NodeBehind("it lists an enabled model as disabled")
        return models

    return await retrying(attempt)


async def confirmed_slas(
    node: NodeClient, contracts: Contracts, wanted: Collection[int]
) -> list[int]:
    """Return the node's SLAs, once the chain shows that none of `wanted` is wrongly missing."""

    async def attempt() -> list[int]:
        allowed = (await node.refresh()).allowed_slas
        for sla in wanted:
            if sla not in allowed and await contracts.job_registry.read("allowedSla", sla):
                raise NodeBehind(f"it does not know that an SLA of {sla} s is allowed")
        return allowed

    return await retrying(attempt)
