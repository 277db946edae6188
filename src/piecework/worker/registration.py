"""Publishing a worker's identity, capacity and prices. Only what differs is sent."""

import json
import logging
import shlex
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from piecework.chain.errors import DeploymentError
from piecework.chain.registries.reader import RegistryReader
from piecework.chain.registries.views import ProviderView
from piecework.nodeapi import NodeClient, NotFound
from piecework.nodeapi.confirming import confirmed_models, confirmed_slas
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import MAX_QUOTES, STANDARD_SLAS, Ask, effective_cap
from piecework.protocol.model_cards import MAX_CARDS, encode_cards
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.protocol.wire.channels import ChannelOffer
from piecework.protocol.wire.discovery import Asks, ChainInfo, Model, OneProvider
from piecework.protocol.wire.ops import (
    AskQuote,
    AskSnapshot,
    AsksPublished,
    PublishAsks,
    RequestCapacityOp,
    SetIdentityOp,
)
from piecework.worker.channels.payouts import set_payout_address
from piecework.worker.listing import Listing, ask_changes, rates_of
from piecework.worker.models import ServedModel
from piecework.worker.state import CapacityRequest, StateFolder

log = logging.getLogger("piecework.worker")

PAGE = 1000
# At the lowest reputation a provider gets a tenth of the capacity that it asks for.
CAPACITY_PER_SLOT = 10


class CannotServe(PieceworkError):
    """This key, or one of its models, may not serve on this deployment."""


@dataclass(frozen=True)
class ProviderIdentity:
    box_key: bytes
    channels: ChannelOffer
    """Published only if the deployment and the node both have channels."""
    payout_address: str | None


def has_channels(node: NodeClient, registry: RegistryReader) -> bool:
    """Return whether the node relays for the deployment's channel contracts, if it has any."""
    ours, its = registry.deployment.contracts.channels, node.info.channels
    return ours is not None and its is not None and ours.model_dump() == its.model_dump()


async def register(
    node: NodeClient,
    registry: RegistryReader,
    state: StateFolder,
    models: Sequence[ServedModel],
    identity: ProviderIdentity,
    unopened: Container[str],
) -> list[Listing]:
    """Publish the identity, capacity and asks, and return a listing for each model. Idempotent.

    Nothing is published unless every model can be served. `CannotServe` is raised only for what
    the contracts confirm.
    """
    info = await node.refresh()
    await check_node(info, registry)
    provider = await require_provider(registry, node.wallet.address)
    _require_listed(provider)
    allowed = await confirmed_slas(node, registry.contracts, STANDARD_SLAS)
    slas = tuple(sla for sla in STANDARD_SLAS if sla in allowed)
    if not slas:
        raise _cannot_serve("Neither standard SLA is allowed", f"sla allow {STANDARD_SLAS[0]}")
    registered = await confirmed_models(node, registry.contracts)
    listings = [
        Listing(
            model,
            provider.provider_id,
            _model_id(model.name, registered),
            *rates_of(model, info.decimals),
            slas,
            is_open=model.name not in unopened,
        )
        for model in models
    ]
    for listing in listings:
        await _require_allowed(node, registry, listing)

    # Prices go last, since they are what brings orders.
    contracts = registry.contracts.channels if has_channels(node, registry) else None
    if contracts and identity.payout_address:
        await set_payout_address(node, contracts, provider.provider_id, identity.payout_address)
    await _publish_identity(node, registry, provider, identity, listings)
    wanted = CAPACITY_PER_SLOT * sum(model.slots for model in models)
    # No view tells what was asked for. A low ceiling hides it, so the last request is on record.
    on_record = state.capacity_request == CapacityRequest(n=wanted, issued_at=provider.capacity_at)
    evident = provider.capacity >= max(2, effective_cap(provider.reputation, wanted, wanted))
    if not (on_record or evident):
        state.save_capacity_request(await _request_capacity(node, provider, wanted))
    await _publish_asks(node, provider, [ask for listing in listings for ask in listing.asks])
    return listings


async def publish_changes(
    node: NodeClient,
    registry: RegistryReader,
    identity: ProviderIdentity,
    listings: Sequence[Listing],
) -> None:
    """Publish the cards and prices that have changed since `register`."""
    provider = await require_provider(registry, node.wallet.address)
    await _publish_identity(node, registry, provider, identity, listings)
    await _publish_asks(node, provider, [ask for listing in listings for ask in listing.asks])


async def require_provider(registry: RegistryReader, operator: str) -> ProviderView:
    if (provider := await registry.provider(operator)) is None:
        raise _cannot_serve(
            f"{operator} is not a registered provider",
            f"provider register {operator} --ceiling 1000",
        )
    return provider


async def check_node(info: ChainInfo, registry: RegistryReader) -> None:
    """Check the node before anything is signed. Wrong decimals alone would change every price."""
    await registry.contracts.verify()
    decimals = await registry.contracts.usdc.read("decimals")
    named = info.contracts.model_dump()
    addresses = registry.deployment.contracts.model_dump(include=set(named))
    ours = (registry.deployment.chain_id, addresses, decimals)
    if (info.chain_id, named, info.decimals) != ours:
        raise DeploymentError(
            "The node names another chain, other contracts or another token than the "
            "deployment does. Check the deployment's node_url."
        )


def _require_listed(provider: ProviderView) -> None:
    who = provider.provider_id
    if not provider.listed:
        raise _cannot_serve(f"Provider {who} is not listed", f"provider set-listing {who} listed")
    if provider.capacity == 0:
        raise _cannot_serve(f"Provider {who} may hold no job", f"provider set-ceiling {who} 1000")


def _model_id(name: str, models: list[Model]) -> int:
    named = [model.vorq for model in models if model.id == name]
    if not named:
        known = ", ".join(repr(model.id) for model in models[:20]) or "none"
        raise _cannot_serve(
            f"The deployment has no model {name!r}; it has {known}",
            f"model register {shlex.quote(name)}",
        )
    model = next((model for model in named if model.enabled), None)
    if model is None:
        raise _cannot_serve(f"The model {name!r} is disabled", f"model enable {named[0].model_id}")
    return model.model_id


async def _require_allowed(node: NodeClient, registry: RegistryReader, listing: Listing) -> None:
    who, model_id = listing.provider_id, listing.model_id
    if not await registry.contracts.provider_registry.read("modelAllowed", who, model_id):
        # Only logs list the models that it has, which the command must name again.
        others = (await node.get(f"/evm/providers/{who}", OneProvider)).allowed_models
        raise _cannot_serve(
            f"Provider {who} is not allowed the model {listing.model.name!r}",
            f"provider set-models {who} {','.join(map(str, [*others, model_id]))}",
        )


def _cannot_serve(cause: str, command: str) -> CannotServe:
    return CannotServe(f"{cause}. The deployment's curation can run `piecework admin {command}`.")


def _evidence(
    offer: ChannelOffer | None, models: Sequence[ServedModel], decimals: int
) -> JsonObject:
    evidence: JsonObject = {}
    if offer is not None:
        evidence["channels"] = offer.to_wire(decimals, exclude_none=True)
    if cards := [(model.name, model.backend.card) for model in models if model.backend.card]:
        evidence["cards"] = encode_cards(dict(cards[:MAX_CARDS]))
    return evidence


async def _publish_identity(
    node: NodeClient,
    registry: RegistryReader,
    provider: ProviderView,
    identity: ProviderIdentity,
    listings: Sequence[Listing],
) -> None:
    offer = identity.channels if has_channels(node, registry) else None
    models = [listing.model for listing in listings if listing.is_open]
    box_key, wanted = identity.box_key, _evidence(offer, models, node.info.decimals)
    published = await _published_evidence(node, provider)
    ours = {key: published[key] for key in ("channels", "cards") if key in published}
    # Through JSON, in which a card's tuples are lists.
    if (provider.box_key, ours) == (box_key, json.loads(compact_json(wanted))):
        return
    log.info("Publishing the identity.")
    # Only the node reports the rest of the evidence, and nothing is signed on its word.
    evidence = compact_json(wanted) if wanted else b""
    issued_at = max(node.now(), provider.identity_at + 1)
    signature = node.wallet.sign(node.domains.set_identity(box_key, evidence, issued_at))
    await node.relay(
        SetIdentityOp(box_key=box_key, evidence=evidence, issued_at=issued_at, signature=signature)
    )


async def _published_evidence(node: NodeClient, provider: ProviderView) -> dict[str, Any]:
    """Return the identity's evidence, which only the logs have."""
    with suppress(NotFound):
        evidence = (await node.get(f"/evm/providers/{provider.provider_id}", OneProvider)).evidence
        if isinstance(evidence, dict):
            return evidence
    return {}


async def _request_capacity(node: NodeClient, provider: ProviderView, n: int) -> CapacityRequest:
    log.info("Requesting capacity.")
    issued_at = max(node.now(), provider.capacity_at + 1)
    signature = node.wallet.sign(node.domains.request_capacity(n, issued_at))
    await node.relay(RequestCapacityOp(n=n, issued_at=issued_at, signature=signature))
    return CapacityRequest(n=n, issued_at=issued_at)


async def _publish_asks(node: NodeClient, provider: ProviderView, wanted: list[Ask]) -> None:
    changes = ask_changes(await _published_asks(node, provider.provider_id), wanted)
    signed_at = provider.asks_at
    for start in range(0, len(changes), MAX_QUOTES):
        log.info("Publishing prices.")
        signed_at = max(node.now(), signed_at + 1)
        asks = changes[start : start + MAX_QUOTES]
        quotes = [AskQuote.model_validate(ask, from_attributes=True) for ask in asks]
        body = PublishAsks(
            snapshot=AskSnapshot(
                provider_id=provider.provider_id, signed_at=signed_at, quotes=quotes
            ),
            signature=node.wallet.sign(node.domains.asks(provider.provider_id, signed_at, asks)),
        )
        await node.call("PUT", "/evm/asks", AsksPublished, body=body, session=True, write=True)


async def _published_asks(node: NodeClient, provider_id: int) -> list[Ask]:
    ours: list[Ask] = []
    for offset in count(0, PAGE):
        page = (await node.get("/evm/asks", Asks, params={"limit": PAGE, "offset": offset})).asks
        ours += [
            Ask(ask.model_id, ask.sla, ask.rate_in, ask.rate_out)
            for ask in page
            if ask.provider_id == provider_id
        ]
        if len(page) < PAGE:
            break
    return ours
