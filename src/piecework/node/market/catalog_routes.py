"""What there is: the chain, models, providers, prices, balances, and the node's own health."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from piecework.node.app import Node
from piecework.node.errors import not_found
from piecework.node.http.callers import reading_chain
from piecework.node.http.requests import Paged, ReadyNode
from piecework.node.http.responses import answer, json_response, listing
from piecework.node.market import job_queries
from piecework.node.market.catalog import Catalog
from piecework.node.market.views import logged_json, model_view, provider_view
from piecework.protocol.wire import discovery as wire
from piecework.protocol.wire.base import Address

router = APIRouter(tags=["discovery"])

OptionalId = Annotated[int | None, Query(ge=0, lt=2**32)]


@router.get("/evm/chain", response_model=wire.ChainInfo)
async def get_chain(node: ReadyNode) -> Response:
    """All that is needed to sign for this deployment."""
    domains, catalog = node.domains, node.catalog
    info = wire.ChainInfo(
        chain_id=domains.chain_id,
        contracts=wire.ContractAddresses(
            job_registry=domains.job_registry,
            provider_registry=domains.provider_registry,
            ask_registry=domains.ask_registry,
            usdc=domains.token,
        ),
        decimals=node.decimals,
        token_domain=wire.TokenDomain(name=domains.token_name, version=domains.token_version),
        head_block=node.follower.status.head_block or node.block,
        block_time_ms=node.follower.block_time_ms,
        fee_bps=catalog.fees.fee_bps,
        gas_fee=catalog.fees.gas_fee,
        allowed_slas=sorted(catalog.allowed_slas),
        now=await node.clock.now(),
    )
    return answer(node, info)


@router.get("/v1/models", response_model=wire.Models)
@router.get("/evm/models", response_model=wire.Models)
async def list_models(node: ReadyNode, page: Paged) -> Response:
    """By id, disabled ones included. Without `limit` the list is complete."""
    models = list(node.catalog.models.values())
    shown = page.of(models) if page.limit else models[page.offset :]
    body = wire.Models(
        data=[model_view(m, node.settings.model_hints) for m in shown], as_of_block=node.block
    )
    return listing(node, body, "data", page)


@router.get("/v1/models/{name:path}", response_model=wire.OneModel)
async def get_model(node: ReadyNode, name: str) -> Response:
    model = node.catalog.model_named(name)
    if model is None:
        raise not_found("There is no model of that name. See GET /v1/models.", "model_not_found")
    view = model_view(model, node.settings.model_hints)
    return answer(node, wire.OneModel(**dict(view), as_of_block=node.block))


@router.get("/evm/providers", response_model=wire.Providers)
async def list_providers(node: ReadyNode, page: Paged) -> Response:
    active = await node.database.read(job_queries.active_jobs)
    shown = [provider_view(p, active[p.id]) for p in page.of([*node.catalog.providers.values()])]
    return listing(node, wire.Providers(providers=shown, as_of_block=node.block), "providers", page)


@router.get("/evm/providers/{provider_id}", response_model=wire.OneProvider)
async def get_provider(node: ReadyNode, provider_id: int) -> Response:
    provider = node.catalog.providers.get(provider_id)
    if provider is None:
        raise not_found("There is no provider with that id.")
    view = provider_view(provider, (await node.database.read(job_queries.active_jobs))[provider_id])
    return answer(node, wire.OneProvider(**dict(view), as_of_block=node.block))


@router.get("/evm/allowlist", response_model=wire.Allowlist)
async def list_allowlist(node: ReadyNode, page: Paged) -> Response:
    """Code measurements that curation has marked. Nothing checks a provider against them."""
    entries = [
        wire.AllowlistEntry(key=key, status=status, entry=logged_json(entry))
        for key, (status, entry) in page.of(sorted(node.catalog.allowlist.items()))
    ]
    return listing(node, wire.Allowlist(entries=entries, as_of_block=node.block), "entries", page)


@router.get("/evm/asks", response_model=wire.Asks)
async def list_asks(node: ReadyNode, page: Paged, model: OptionalId = None) -> Response:
    """The prices of listed providers."""
    asks = page.of(_listed_asks(node.catalog, model))
    return listing(node, wire.Asks(asks=asks, as_of_block=node.block), "asks", page)


@router.get("/evm/asks/floors", response_model=wire.Floors)
async def list_floors(
    node: ReadyNode, page: Paged, model: OptionalId = None, sla: OptionalId = None
) -> Response:
    """The lowest rates for each model and SLA. The two may be different providers'."""
    markets = defaultdict(list)
    for ask in _listed_asks(node.catalog, model):
        if sla in (None, ask.sla):
            markets[ask.model_id, ask.sla].append(ask)
    floors = [
        wire.Floor(
            model_id=model_id,
            sla=sla_secs,
            rate_in=min(ask.rate_in for ask in asks),
            rate_out=min(ask.rate_out for ask in asks),
        )
        for (model_id, sla_secs), asks in page.of(sorted(markets.items()))
    ]
    return listing(node, wire.Floors(floors=floors, as_of_block=node.block), "floors", page)


def _listed_asks(catalog: Catalog, model_id: int | None) -> list[wire.PublishedAsk]:
    return [
        wire.PublishedAsk(
            provider_id=provider.id,
            model_id=ask.model_id,
            sla=ask.sla,
            rate_in=ask.rate_in,
            rate_out=ask.rate_out,
        )
        for provider in catalog.providers.values()
        if provider.listed
        for _, ask in sorted(provider.asks.items())
        if model_id in (None, ask.model_id)
    ]


@router.get("/evm/balances/{address}", response_model=wire.Balances)
async def get_balances(
    node: ReadyNode, address: Annotated[Address, Path()], request: Request
) -> Response:
    registry = node.contracts.job_registry
    now = await node.clock.now()
    async with reading_chain(node, request, 3):
        wallet, prepaid, nonce, committed = await asyncio.gather(
            node.contracts.usdc.read("balanceOf", address),
            registry.read("balanceOf", address),
            registry.read("withdrawalNonce", address),
            node.database.read(job_queries.commitments, address, now, ()),
        )
    balances = wire.Balances(
        address=address,
        wallet=wallet,
        prepaid=prepaid,
        wallet_committed=committed.wallet,
        prepaid_committed=committed.prepaid,
        withdrawal_nonce=nonce,
        as_of_block=node.block,
    )
    return answer(node, balances)


@router.get("/healthz")
async def get_health() -> Response:
    """200 while the process serves."""
    return json_response({"ok": True})


@router.get("/readyz", response_model=wire.Readiness, responses={503: {"model": wire.Readiness}})
async def get_readiness(request: Request) -> Response:
    """200 while the node can do all its work, else 503 with each cause. Alert on this."""
    return _probe(request, lambda readiness: readiness.ready)


@router.get("/servingz", response_model=wire.Readiness, responses={503: {"model": wire.Readiness}})
async def get_serving(request: Request) -> Response:
    """200 while this process answers reads and takes settles, else 503. Route on this."""
    return _probe(request, lambda readiness: readiness.serving)


def _probe(request: Request, passes: Callable[[wire.Readiness], bool]) -> Response:
    node: Node = request.app.state.node  # Not as a dependency, which waits for the database.
    readiness = node.readiness()
    if passes(readiness):
        return answer(node, readiness)
    return json_response(readiness.to_wire(node.decimals), 503, {"x-vorq-retryable": "true"})
