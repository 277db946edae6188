"""The routes of the HTTP API."""

from functools import partial

from fastapi import APIRouter

from piecework.node.admission import job_routes as job_writes
from piecework.node.admission import routes as ops
from piecework.node.auth import routes as auth
from piecework.node.auth.sessions import Sessions
from piecework.node.automations import routes as automations
from piecework.node.batches import routes as batches
from piecework.node.batches.lines import count_lines
from piecework.node.blobs.api import routes as files
from piecework.node.blobs.api.automation_uploads import store_container
from piecework.node.blobs.api.uploads import Uploaders
from piecework.node.channels import routes as channels
from piecework.node.key_escrow import routes as escrow
from piecework.node.market import catalog_routes, job_routes
from piecework.node.wiring.parts import Parts
from piecework.protocol.wire.channels import ChannelContractAddresses


def api_routers(parts: Parts) -> list[APIRouter]:
    """Return each feature's routes, bound to the parts that it needs."""
    database, index, clock, sync = parts.database, parts.index, parts.clock, parts.sync
    contracts, domains = parts.contracts, parts.domains
    settings, blobs = parts.settings, parts.blobs
    callers, codec, sessions = parts.callers, parts.codec, Sessions(database)
    uploaders = Uploaders(
        database, index, contracts, callers, blobs.quotas, settings, parts.decimals
    )
    store = partial(store_container, database, blobs, uploaders.is_funded, settings)
    at = parts.deployment.contracts.channels
    return [
        auth.routes(database, index, domains, callers, codec),
        catalog_routes.routes(
            database,
            index,
            sync,
            clock,
            contracts,
            domains,
            settings.model_hints,
            ChannelContractAddresses(**dict(at)) if at else None,
            parts.tunnel.presence.channels_of,
            callers,
            codec,
        ),
        job_writes.routes(
            parts.writes.submit_one,
            parts.order_validator.quote,
            parts.leases,
            index,
            clock,
            callers,
            codec,
        ),
        job_routes.routes(
            database, index, clock, parts.rpc, parts.long_polls, sessions, callers, codec
        ),
        ops.routes(parts.writes, database, index, clock, sessions, callers, codec),
        files.routes(
            database,
            blobs,
            uploaders,
            count_lines,
            settings.max_file_bytes,
            sessions,
            callers,
            codec,
        ),
        batches.routes(
            database, index, clock, blobs, parts.leases, parts.bus, sessions, callers, codec
        ),
        escrow.routes(
            parts.escrow_keys, database, index, clock, contracts, domains, callers, codec
        ),
        automations.routes(
            database, index, sync, clock, parts.automation_health, store, callers, codec
        ),
        channels.routes(database, index, parts.rpc, callers, codec, is_deployed=at is not None),
    ]
