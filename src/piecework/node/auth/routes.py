"""Logging in with a wallet's signature."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from piecework.keys.wallet import signer_of
from piecework.node.auth import credentials
from piecework.node.auth.callers import Callers
from piecework.node.auth.credentials import SessionOwner
from piecework.node.db.database import Database
from piecework.node.errors import ApiError, api_error, invalid, not_registered
from piecework.node.http.codec import Codec, json_response
from piecework.node.http.openapi import takes
from piecework.node.index_view import IndexView
from piecework.node.limits import ANONYMOUS
from piecework.protocol.signing import Domains
from piecework.protocol.wire.base import Address
from piecework.protocol.wire.discovery import Nonce, SessionGrant, SessionRequest


def routes(
    database: Database, index: IndexView, domains: Domains, callers: Callers, codec: Codec
) -> APIRouter:
    router = APIRouter(tags=["sessions"])
    key: bytes | None = None

    async def nonce_key() -> bytes:
        nonlocal key
        key = key or await database.write(credentials.nonce_key)
        return key

    @router.get("/auth/nonce", response_model=Nonce)
    async def get_nonce(address: Annotated[Address, Query()]) -> Response:
        """Return a nonce to sign. It lasts 300 s and is spent by its first use, good or bad."""
        nonce, expires_at = credentials.new_nonce(await nonce_key(), address)
        return codec.response(Nonce(nonce=nonce, expires_at=expires_at, chain_id=domains.chain_id))

    @router.post("/auth/session", response_model=SessionGrant, openapi_extra=takes(SessionRequest))
    async def open_session(request: Request) -> Response:
        """Trade a signed nonce for a bearer token that lasts 24 hours."""
        login = codec.parse(SessionRequest, await callers.read_json(request))
        issued_to = await database.read(credentials.nonce_address, await nonce_key(), login.nonce)
        if issued_to is None:
            raise _bad_nonce()
        signer = signer_of(domains.session(login.address, login.nonce), login.signature)
        is_signed, logins = signer == login.address == issued_to, callers.limits.logins
        # A bad login is stored too, so it is charged to the same rate limit.
        logins.take(
            1, await callers.of_wallet(issued_to) if is_signed and logins.left < 1 else ANONYMOUS
        )
        try:
            if not is_signed:
                message = "The nonce is not signed by the address that it was given to."
                raise api_error(
                    401, "authentication_error", message, "invalid_signature", "signature"
                )
            provider_id = provider_id_of(issued_to) if login.role == "provider" else None
        except ApiError as error:
            if not error.retryable:
                await database.write(credentials.spend, login.nonce)
            raise

        owner = SessionOwner(login.address, is_provider=provider_id is not None)
        if (opened := await database.write(credentials.open_session, login.nonce, owner)) is None:
            raise _bad_nonce()
        token, expires_at = opened
        grant = SessionGrant(token=token, expires_at=expires_at, provider_id=provider_id)
        return json_response(grant.to_wire(codec.decimals, exclude_none=True))

    def provider_id_of(operator: str) -> int:
        index.require_ready()
        if (provider := index.catalog.provider_of(operator)) is None:
            raise not_registered(operator)
        return provider.id

    return router


def _bad_nonce() -> ApiError:
    return invalid("The nonce is unknown, spent or expired. Get another.", param="nonce")
