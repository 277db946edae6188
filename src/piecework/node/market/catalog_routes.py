"""The discovery routes: the chain, models, providers, prices and balances."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.clock import ChainClock
from piecework.node.auth.callers import Callers
from piecework.node.catalog import Catalog, ProviderEntry
from piecework.node.cluster.sync_status import SyncStatus
from piecework.node.db.database import Database
from piecework.node.errors import not_found
from piecework.node.http.codec import Codec
from piecework.node.http.paging import Paged
from piecework.node.index_view import IndexView
from piecework.node.market import job_queries
from piecework.node.market.views import logged_json, model_view, provider_view
from piecework.protocol.signing import Domains
from piecework.protocol.wire import discovery as wire
from piecework.protocol.wire.base import Address
from piecework.protocol.wire.channels import ChannelContractAddresses, ProviderChannels

OptionalId = Annotated[int | None, Query(ge=0, lt=2**32)]


def routes(
    database: Database,
    index: IndexView,
    sync: SyncStatus,
    clock: ChainClock,
    contracts: Contracts,
    domains: Domains,
    model_hints: Mapping[str, wire.ModelHints],
    channels: ChannelContractAddresses | None,
    channels_of: Callable[[ProviderEntry], ProviderChannels | None],
    callers: Callers,
    codec: Codec,
) -> APIRouter:
    router = APIRouter(tags=["discovery"], dependencies=[Depends(index.ready)])

    def view_of(provider: ProviderEntry, active_jobs: int) -> wire.Provider:
        offer = channels_of(provider) if channels else None
        return provider_view(provider, active_jobs).model_copy(update={"channels": offer})

    @router.get("/evm/chain", response_model=wire.ChainInfo)
    async def get_chain() -> Response:
        """Return all that is needed to sign for this deployment."""
        catalog = index.catalog
        info = wire.ChainInfo(
            chain_id=domains.chain_id,
            contracts=wire.ContractAddresses(
                job_registry=domains.job_registry,
                provider_registry=domains.provider_registry,
                ask_registry=domains.ask_registry,
                usdc=domains.token,
            ),
            decimals=codec.decimals,
            token_domain=wire.TokenDomain(name=domains.token_name, version=domains.token_version),
            head_block=sync.status.head_block or index.block,
            block_time_ms=sync.block_time_ms,
            fee_bps=catalog.fees.fee_bps,
            gas_fee=catalog.fees.gas_fee,
            allowed_slas=sorted(catalog.allowed_slas),
            now=await clock.now(),
            channels=channels,
        )
        return codec.response(info)

    @router.get("/v1/models", response_model=wire.Models)
    @router.get("/evm/models", response_model=wire.Models)
    async def list_models(page: Paged) -> Response:
        """List the models by id, disabled ones included. Without `limit` the list is complete."""
        models = list(index.catalog.models.values())
        shown = page.of(models) if page.limit else models[page.offset :]
        body = wire.Models(
            data=[model_view(m, model_hints) for m in shown], as_of_block=index.block
        )
        return codec.listing(body, "data", page)

    @router.get("/v1/models/{name:path}", response_model=wire.OneModel)
    async def get_model(name: str) -> Response:
        model = index.catalog.model_named(name)
        if model is None:
            raise not_found(
                "There is no model of that name. See GET /v1/models.", "model_not_found"
            )
        view = model_view(model, model_hints)
        return codec.response(wire.OneModel(**dict(view), as_of_block=index.block))

    @router.get("/evm/providers", response_model=wire.Providers)
    async def list_providers(page: Paged) -> Response:
        active = await database.read(job_queries.active_jobs)
        shown = [view_of(p, active[p.id]) for p in page.of([*index.catalog.providers.values()])]
        return codec.listing(
            wire.Providers(providers=shown, as_of_block=index.block), "providers", page
        )

    @router.get("/evm/providers/{provider_id}", response_model=wire.OneProvider)
    async def get_provider(provider_id: int) -> Response:
        provider = index.catalog.providers.get(provider_id)
        if provider is None:
            raise not_found("There is no provider with that id.")
        view = view_of(provider, (await database.read(job_queries.active_jobs))[provider_id])
        return codec.response(wire.OneProvider(**dict(view), as_of_block=index.block))

    @router.get("/evm/allowlist", response_model=wire.Allowlist)
    async def list_allowlist(page: Paged) -> Response:
        """List the code measurements that curation has marked. Nothing enforces them."""
        entries = [
            wire.AllowlistEntry(key=key, status=status, entry=logged_json(entry))
            for key, (status, entry) in page.of(sorted(index.catalog.allowlist.items()))
        ]
        return codec.listing(
            wire.Allowlist(entries=entries, as_of_block=index.block), "entries", page
        )

    @router.get("/evm/asks", response_model=wire.Asks)
    async def list_asks(page: Paged, model: OptionalId = None) -> Response:
        """List the prices of listed providers."""
        asks = page.of(_listed_asks(index.catalog, model))
        return codec.listing(wire.Asks(asks=asks, as_of_block=index.block), "asks", page)

    @router.get("/evm/asks/floors", response_model=wire.Floors)
    async def list_floors(
        page: Paged, model: OptionalId = None, sla: OptionalId = None
    ) -> Response:
        """List the lowest rates by model and SLA. The two may be different providers'."""
        markets = defaultdict(list)
        for ask in _listed_asks(index.catalog, model):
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
        return codec.listing(wire.Floors(floors=floors, as_of_block=index.block), "floors", page)

    @router.get("/evm/balances/{address}", response_model=wire.Balances)
    async def get_balances(address: Annotated[Address, Path()], request: Request) -> Response:
        """Return a wallet's token balances, and how much its unclaimed orders need of each."""
        registry = contracts.job_registry
        now = await clock.now()
        async with callers.reading_chain(request, 3):
            wallet, prepaid, nonce, committed = await asyncio.gather(
                contracts.usdc.read("balanceOf", address),
                registry.read("balanceOf", address),
                registry.read("withdrawalNonce", address),
                database.read(job_queries.commitments, address, now, ()),
            )
        balances = wire.Balances(
            address=address,
            wallet=wallet,
            prepaid=prepaid,
            wallet_committed=committed.wallet,
            prepaid_committed=committed.prepaid,
            withdrawal_nonce=nonce,
            as_of_block=index.block,
        )
        return codec.response(balances)

    return router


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
