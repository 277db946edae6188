"""Who a request is from, as far as the limits care. It is looked up only when room is short."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from fastapi import Request
from fastapi.security.utils import get_authorization_scheme_param

from piecework.node.app import Node
from piecework.node.auth import credentials
from piecework.node.limits import ANYBODY, Caller, Room


async def caller_of(request: Request) -> Caller:
    if not hasattr(request.state, "caller"):
        request.state.caller = await _look_up(request.app.state.node, request)
    caller: Caller = request.state.caller
    return caller


async def _look_up(node: Node, request: Request) -> Caller:
    scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() != "bearer":
        return ANYBODY
    session = await node.database.read(credentials.holder_of, token)
    return ANYBODY if session is None else await node.caller(session.address)


@asynccontextmanager
async def place_in(room: Room, request: Request, amount: int = 1) -> AsyncIterator[None]:
    with room.place(amount, ANYBODY if room.fits(amount) else await caller_of(request)):
        yield


def reading_chain(node: Node, request: Request, calls: int) -> AbstractAsyncContextManager[Caller]:
    return node.limits.reading_chain(calls, partial(caller_of, request))
