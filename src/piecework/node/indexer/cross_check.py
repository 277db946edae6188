"""Compares the index with what the contracts count and hold, which no missing log can change."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from piecework.automation.state import AutomationState, AutomationStatus
from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.reader import MAX_JOBS_PER_READ
from piecework.chain.registries.state_diff import (
    Expected,
    difference_at,
    expected_of_automations,
    sample,
)
from piecework.chain.rpc.blocks import BlockRef
from piecework.chain.rpc.client import Rpc
from piecework.node.automations import automation_queries
from piecework.node.automations.tables import automations
from piecework.node.catalog import Catalog, ProviderEntry
from piecework.node.db.database import Database
from piecework.node.indexer import index_queries
from piecework.node.market import job_queries
from piecework.node.market.tables import jobs
from piecework.protocol.ids import to_hex
from piecework.protocol.jobs import STANDARD_SLAS, State


class _Snapshot(NamedTuple):
    block: BlockRef
    catalog: Catalog
    active_jobs: Counter[int]
    job_states: dict[str, int]
    automation_count: int
    live_count: int
    some_live: list[AutomationState]


async def difference(
    database: Database, rpc: Rpc, contracts: Contracts, thorough: bool
) -> str | None:
    """Return the first difference. Raise ChainError if the index's block cannot be read."""
    if (ours := await database.read(_snapshot, thorough)) is None:
        return None
    expected = [*_of_catalog(contracts, ours.catalog, thorough)]
    for provider_id in sample(ours.catalog.providers, thorough=thorough):
        expected += _of_provider(contracts, ours.catalog.providers[provider_id], ours)
    if contracts.has_automations:
        registry = contracts.automation_registry
        expected.append(Expected(registry, "jobCount", (), ours.automation_count))
        expected += expected_of_automations(contracts, ours.live_count, ours.some_live)
    return await difference_at(rpc, contracts, ours.block, expected, ours.job_states)


def _of_catalog(contracts: Contracts, catalog: Catalog, thorough: bool) -> Iterator[Expected]:
    registry, providers = contracts.job_registry, contracts.provider_registry
    yield Expected(providers, "nextProviderId", (), len(catalog.providers) + 1)
    yield Expected(providers, "nextModelId", (), len(catalog.models) + 1)
    yield Expected(registry, "feeBps", (), catalog.fees.fee_bps)
    yield Expected(registry, "gasFee", (), catalog.fees.gas_fee)
    yield Expected(registry, "treasury", (), catalog.treasury)
    # The contracts cannot list their SLAs, so the standard ones are read even if no log names them.
    for sla in sorted({*STANDARD_SLAS, *sample(catalog.allowed_slas, thorough=thorough)}):
        yield Expected(registry, "allowedSla", (sla,), sla in catalog.allowed_slas)
    for model_id in sample(catalog.models, thorough=thorough):
        yield Expected(providers, "modelEnabled", (model_id,), catalog.models[model_id].enabled)


def _of_provider(
    contracts: Contracts, provider: ProviderEntry, ours: _Snapshot
) -> Iterator[Expected]:
    providers, asks, who = contracts.provider_registry, contracts.ask_registry, (provider.id,)
    yield Expected(providers, "operatorOf", who, provider.operator)
    yield Expected(providers, "isListed", who, provider.listed)
    yield Expected(providers, "reputationOf", who, provider.reputation)
    yield Expected(providers, "effectiveCap", who, provider.capacity)
    yield Expected(providers, "boxKeyOf", who, to_hex(provider.box_key or bytes(32)), to_hex)
    # No model has the id 0, so this asks whether the provider may serve every model.
    yield Expected(providers, "modelAllowed", (*who, 0), provider.may_serve(0))
    yield Expected(asks, "lastSignedAt", who, provider.asks_signed_at)
    yield Expected(contracts.job_registry, "activeJobs", who, ours.active_jobs[provider.id])


def _snapshot(db: Connection, thorough: bool) -> _Snapshot | None:
    if not (checkpoints := index_queries.recent_checkpoints(db)):
        return None
    table = automations
    live = db.scalars(select(table.c.id).where(table.c.status == AutomationStatus.PENDING)).all()
    return _Snapshot(
        block=BlockRef(*checkpoints[0]),
        catalog=Catalog.from_history(index_queries.catalog_history(db)),
        active_jobs=job_queries.active_jobs(db),
        job_states=_unended_jobs(db, thorough),
        automation_count=db.scalar(select(func.count()).select_from(table)) or 0,
        live_count=len(live),
        some_live=list(automation_queries.by_id(db, sample(live, thorough=thorough)).values()),
    )


def _unended_jobs(db: Connection, thorough: bool) -> dict[str, int]:
    job = jobs.c
    claimed = job.state == State.CLAIMED
    claimable = (job.state == State.OPEN) & (job.expires_at > int(time.time()))
    order = job.job_id if thorough else func.random()
    states: dict[str, int] = {}
    for unended in (claimed, claimable):
        some = select(job.job_id, job.state).where(unended).order_by(order)
        states |= {
            row.job_id: row.state for row in db.execute(some.limit(MAX_JOBS_PER_READ - len(states)))
        }
    return states
