"""Publishing a worker's identity, capacity and prices. Only what differs is sent."""

import logging
import shlex
from collections.abc import Sequence
from itertools import count

from piecework.nodeapi import NodeClient
from piecework.nodeapi.confirming import confirmed_models, confirmed_slas
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import MAX_QUOTES, Ask, effective_cap
from piecework.protocol.money import parse_amount
from piecework.protocol.wire.discovery import Asks, Model, OneProvider
from piecework.protocol.wire.ops import (
    AskQuote,
    AskSnapshot,
    AsksPublished,
    PublishAsks,
    RequestCapacityOp,
    SetIdentityOp,
)
from piecework.worker.ledger import Ledger, Standing
from piecework.worker.models import ServedModel
from piecework.worker.policy import CAPACITY_PER_SLOT, STANDARD_SLAS, Listing, ask_changes
from piecework.worker.state import CapacityRequest, StateFolder

log = logging.getLogger("piecework.worker")

PAGE = 1000


class CannotServe(PieceworkError):
    """This key, or one of its models, may not serve on this deployment."""


async def register(
    link: NodeClient,
    ledger: Ledger,
    state: StateFolder,
    models: Sequence[ServedModel],
    box_key: bytes,
) -> list[Listing]:
    """Nothing is published unless every model can be served. Safe to repeat.

    CannotServe is raised only for what the contracts confirm.
    """
    info = await link.refresh()
    await ledger.check_node(info)
    standing = await ledger.standing(link.wallet.address)
    if standing is None:
        raise _cannot_serve(
            f"{link.wallet.address} is not a registered provider",
            f"provider register {link.wallet.address} --ceiling 1000",
        )
    _require_admitted(standing)
    allowed = await confirmed_slas(link, ledger.contracts, STANDARD_SLAS)
    slas = tuple(sla for sla in STANDARD_SLAS if sla in allowed)
    if not slas:
        raise _cannot_serve("Neither standard SLA is allowed", f"sla allow {STANDARD_SLAS[0]}")
    registered = await confirmed_models(link, ledger.contracts)
    listings = [
        Listing(
            model,
            standing.provider_id,
            _model_id(model.name, registered),
            parse_amount(model.rate_in, info.decimals),
            parse_amount(model.rate_out, info.decimals),
            slas,
        )
        for model in models
    ]
    for listing in listings:
        await _require_allowed(link, ledger, listing)

    # Prices go last, since they are what brings orders.
    if standing.box_key != box_key:
        await _publish_identity(link, standing, box_key)
    wanted = CAPACITY_PER_SLOT * sum(model.slots for model in models)
    # No view tells what was asked for. A low ceiling hides it, so the last request is on record.
    on_record = state.capacity_request == CapacityRequest(n=wanted, issued_at=standing.capacity_at)
    evident = standing.capacity >= max(2, effective_cap(standing.reputation, wanted, wanted))
    if not (on_record or evident):
        state.save_capacity_request(await _request_capacity(link, standing, wanted))
    await _publish_asks(link, standing, [ask for listing in listings for ask in listing.asks])
    return listings


def _require_admitted(standing: Standing) -> None:
    who = standing.provider_id
    if not standing.listed:
        raise _cannot_serve(f"Provider {who} is not listed", f"provider set-listing {who} listed")
    if standing.capacity == 0:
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


async def _require_allowed(link: NodeClient, ledger: Ledger, listing: Listing) -> None:
    who, model_id = listing.provider_id, listing.model_id
    if not await ledger.contracts.provider_registry.read("modelAllowed", who, model_id):
        # Only logs list the models that it has, which the command must name again.
        others = (await link.get(f"/evm/providers/{who}", OneProvider)).allowed_models
        raise _cannot_serve(
            f"Provider {who} is not allowed the model {listing.model.name!r}",
            f"provider set-models {who} {','.join(map(str, [*others, model_id]))}",
        )


def _cannot_serve(cause: str, command: str) -> CannotServe:
    return CannotServe(f"{cause}. The deployment's curation can run `piecework admin {command}`.")


async def _publish_identity(link: NodeClient, standing: Standing, box_key: bytes) -> None:
    log.info("Publishing the box key.")
    issued_at = max(link.now(), standing.identity_at + 1)
    signature = link.wallet.sign(link.domains.set_identity(box_key, b"", issued_at))
    await link.relay(
        SetIdentityOp(box_key=box_key, evidence=b"", issued_at=issued_at, signature=signature)
    )


async def _request_capacity(link: NodeClient, standing: Standing, n: int) -> CapacityRequest:
    log.info("Asking for capacity.")
    issued_at = max(link.now(), standing.capacity_at + 1)
    signature = link.wallet.sign(link.domains.request_capacity(n, issued_at))
    await link.relay(RequestCapacityOp(n=n, issued_at=issued_at, signature=signature))
    return CapacityRequest(n=n, issued_at=issued_at)


async def _publish_asks(link: NodeClient, standing: Standing, wanted: list[Ask]) -> None:
    changes = ask_changes(await _published_asks(link, standing.provider_id), wanted)
    signed_at = standing.asks_at
    for start in range(0, len(changes), MAX_QUOTES):
        log.info("Publishing prices.")
        signed_at = max(link.now(), signed_at + 1)
        asks = changes[start : start + MAX_QUOTES]
        quotes = [AskQuote.model_validate(ask, from_attributes=True) for ask in asks]
        body = PublishAsks(
            snapshot=AskSnapshot(
                provider_id=standing.provider_id, signed_at=signed_at, quotes=quotes
            ),
            signature=link.wallet.sign(link.domains.asks(standing.provider_id, signed_at, asks)),
        )
        await link.call("PUT", "/evm/asks", AsksPublished, body=body, session=True, write=True)


async def _published_asks(link: NodeClient, provider_id: int) -> list[Ask]:
    ours: list[Ask] = []
    for offset in count(0, PAGE):
        page = (await link.get("/evm/asks", Asks, params={"limit": PAGE, "offset": offset})).asks
        ours += [
            Ask(ask.model_id, ask.sla, ask.rate_in, ask.rate_out)
            for ask in page
            if ask.provider_id == provider_id
        ]
        if len(page) < PAGE:
            break
    return ours
