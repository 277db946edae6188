"""Logging in with a wallet's signature."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from piecework.node.app import Node
from piecework.node.auth import credentials
from piecework.node.auth.credentials import SessionOwner
from piecework.node.errors import ApiError, api_error, invalid, not_registered
from piecework.node.http.openapi import takes
from piecework.node.http.requests import AnyNode, json_object, parse
from piecework.node.http.responses import answer, json_response
from piecework.node.limits import ANYBODY
from piecework.protocol.keys import signer_of
from piecework.protocol.wire.base import Address
from piecework.protocol.wire.discovery import Nonce, SessionGrant, SessionRequest

router = APIRouter(tags=["sessions"])


@router.get("/auth/nonce", response_model=Nonce)
async def get_nonce(node: AnyNode, address: Annotated[Address, Query()]) -> Response:
    """A nonce to sign. It lasts 300 s and is spent by its first use, good or bad."""
    nonce, expires_at = credentials.new_nonce(await node.nonce_key(), address)
    return answer(node, Nonce(nonce=nonce, expires_at=expires_at, chain_id=node.domains.chain_id))


@router.post("/auth/session", response_model=SessionGrant, openapi_extra=takes(SessionRequest))
async def open_session(node: AnyNode, request: Request) -> Response:
    """Trade a signed nonce for a bearer token that lasts 24 hours."""
    login = parse(SessionRequest, await json_object(request), node)
    asked_by = await node.database.read(credentials.asker_of, await node.nonce_key(), login.nonce)
    if asked_by is None:
        raise _bad_nonce()
    signer = signer_of(node.domains.session(login.address, login.nonce), login.signature)
    is_signed, logins = signer == login.address == asked_by, node.limits.logins
    # A bad login is stored too, so it takes from the same ration.
    logins.take(1, await node.caller(asked_by) if is_signed and logins.left < 1 else ANYBODY)
    try:
        if not is_signed:
            message = "The nonce is not signed by the address that it was given to."
            raise api_error(401, "authentication_error", message, "invalid_signature", "signature")
        provider_id = _provider_id(node, asked_by) if login.role == "provider" else None
    except ApiError as refused:
        if not refused.retryable:
            await node.database.write(credentials.spend, login.nonce)
        raise

    holder = SessionOwner(login.address, is_provider=provider_id is not None)
    if (opened := await node.database.write(credentials.open_session, login.nonce, holder)) is None:
        raise _bad_nonce()
    token, expires_at = opened
    grant = SessionGrant(token=token, expires_at=expires_at, provider_id=provider_id)
    return json_response(grant.to_wire(node.decimals, exclude_none=True))


def _provider_id(node: Node, operator: str) -> int:
    node.require_ready()
    if (provider := node.catalog.provider_of(operator)) is None:
        raise not_registered(operator)
    return provider.id


def _bad_nonce() -> ApiError:
    return invalid("The nonce is unknown, spent or expired. Get another.", param="nonce")
