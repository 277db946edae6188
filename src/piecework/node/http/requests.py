"""Reading a request: its session, its page, and a body that is bounded before it is parsed."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import ValidationError

from piecework.node.app import Node
from piecework.node.auth import credentials
from piecework.node.auth.credentials import SessionOwner
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import api_error, bad_field, invalid, no_session, too_large
from piecework.node.http.callers import place_in
from piecework.protocol.bounded_json import (
    REQUEST_LIMITS,
    BadJson,
    TooManyValues,
    ValueCounter,
    parse_json,
)
from piecework.protocol.wire.base import Wire
from piecework.runtime.http.server import bounded_stream

T = TypeVar("T")
W = TypeVar("W", bound=Wire)

KIB, MIB = 2**10, 2**20
DEFAULT_PAGE = 100
# A body of many tiny values takes far more memory parsed than it took to send.
_BYTES_FOR_A_VALUE = 64
# Bodies are counted in steps of this size. The first is free, so a small one is never refused.
_STEP_BYTES = 32 * KIB


async def _node(request: Request) -> Node:
    node: Node = request.app.state.node
    # A write that another process has answered must show here. In an outage the route says so.
    if node.news.shared and node.election.in_touch:
        with suppress(DatabaseUnavailable):
            await node.news.hear()
    return node


AnyNode = Annotated[Node, Depends(_node)]


async def _ready_node(node: AnyNode) -> Node:
    node.require_ready()
    return node


ReadyNode = Annotated[Node, Depends(_ready_node)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def _optional_session(node: AnyNode, bearer: _Bearer) -> SessionOwner | None:
    if bearer is None:
        return None
    return await node.database.read(credentials.holder_of, bearer.credentials)


OptionalSession = Annotated[SessionOwner | None, Depends(_optional_session)]


async def _session(session: OptionalSession) -> SessionOwner:
    if session is None:
        raise no_session()
    return session


Session = Annotated[SessionOwner, Depends(_session)]


@dataclass(frozen=True)
class Page:
    limit: int | None
    offset: int

    @property
    def size(self) -> int:
        return self.limit or DEFAULT_PAGE

    def of(self, items: list[T]) -> list[T]:
        return items[self.offset : self.offset + self.size]


async def _page(
    limit: Annotated[int | None, Query(ge=1, le=1000)] = None,
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
) -> Page:
    return Page(limit, offset)


Paged = Annotated[Page, Depends(_page)]


async def json_object(request: Request, limit: int = MIB) -> dict[str, Any]:
    try:
        body = parse_json(await _held_body(request, limit))
    except TooManyValues as error:
        message = f"The body {error.cause}."
        raise api_error(413, "invalid_request_error", message, "body_too_large") from None
    except BadJson as error:
        raise invalid(f"The body {error.cause}.") from None
    if not isinstance(body, dict):
        raise invalid("The body must be a JSON object.")
    return body


async def _held_body(request: Request, limit: int) -> bytearray:
    """It counts against the bytes of all bodies as it arrives, and until it is answered."""
    room = request.app.state.node.limits.body_bytes
    content, counter, counted = bytearray(), ValueCounter(REQUEST_LIMITS), _STEP_BYTES
    async for chunk in bounded_stream(request, limit, too_large("body", limit)):
        counter.feed(chunk)
        weight = len(content) + len(chunk) + _BYTES_FOR_A_VALUE * counter.values
        if weight > counted:
            more = max(weight - counted, _STEP_BYTES)
            await request.state.held.enter_async_context(place_in(room, request, more))
            counted += more
        content += chunk
    return content


def parse(
    shape: type[W], body: dict[str, Any], node: Node, codes: dict[str, str] | None = None
) -> W:
    """`codes` has the error codes of the fields that have their own."""
    try:
        return shape.from_wire(body, node.decimals)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise bad_field(fault, code=(codes or {}).get(str(fault["loc"][0]))) from None
