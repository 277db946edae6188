"""Applies the limits to a request. Its caller is looked up only when a limit is nearly reached."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import Request
from fastapi.security.utils import get_authorization_scheme_param
from sqlalchemy import Connection

from piecework.node.auth import credentials
from piecework.node.db.database import Database
from piecework.node.http import bodies
from piecework.node.index_view import IndexView
from piecework.node.limits import ANONYMOUS, Caller, Limits, TieredLimit


class Callers:
    """Finds a caller's tier (anonymous, paying or provider), and charges it to the limits."""

    def __init__(
        self,
        database: Database,
        index: IndexView,
        limits: Limits,
        has_paid: Callable[[Connection, str], bool],
    ) -> None:
        self._database = database
        self._index = index
        self._has_paid = has_paid
        self.limits = limits

    async def of_wallet(self, wallet: str) -> Caller:
        """Return the tier of a wallet that a session or a signature has authenticated."""
        if self._index.catalog.provider_of(wallet) is not None:
            return Caller(wallet, is_provider=True)
        return Caller(wallet, await self._database.read(self._has_paid, wallet))

    async def of_request(self, request: Request) -> Caller:
        """Return the tier of the request's session. It is looked up once for each request."""
        if not hasattr(request.state, "caller"):
            request.state.caller = await self._look_up(request)
        caller: Caller = request.state.caller
        return caller

    @asynccontextmanager
    async def hold(
        self, limit: TieredLimit, request: Request, amount: int = 1
    ) -> AsyncIterator[None]:
        """Hold `amount` of a limit for the request's caller, or raise a 429."""
        caller = ANONYMOUS if limit.fits(amount) else await self.of_request(request)
        with limit.hold(amount, caller):
            yield

    def reading_chain(self, request: Request, calls: int) -> AbstractAsyncContextManager[Caller]:
        """Charge `calls` RPC calls to the request's caller, or raise a 429."""
        return self.limits.reading_chain(calls, partial(self.of_request, request))

    async def read_json(self, request: Request, limit: int = bodies.MIB) -> dict[str, Any]:
        """Read the body as a JSON object of at most `limit` bytes, within the memory limit."""
        hold = partial(self.hold, self.limits.body_bytes, request)
        return await bodies.read_json(request, limit, hold)

    async def _look_up(self, request: Request) -> Caller:
        scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
        if scheme.lower() != "bearer":
            return ANONYMOUS
        session = await self._database.read(credentials.session_owner, token)
        return ANONYMOUS if session is None else await self.of_wallet(session.address)
