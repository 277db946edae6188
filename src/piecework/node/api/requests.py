"""Reading a request: its session, its page, and a body that is bounded before it is parsed."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from piecework.node.errors import Refusal, bad_field, invalid, no_session, too_large
from piecework.node.node import Node
from piecework.node.store import credentials
from piecework.node.store.credentials import Holder
from piecework.protocol.wire.base import Wire

T = TypeVar("T")
W = TypeVar("W", bound=Wire)

KIB, MIB = 2**10, 2**20
DEFAULT_PAGE = 100


async def _node(request: Request) -> Node:
    node: Node = request.app.state.node
    return node


async def _ready_node(request: Request) -> Node:
    node = await _node(request)
    node.require_ready()
    return node


AnyNode = Annotated[Node, Depends(_node)]
ReadyNode = Annotated[Node, Depends(_ready_node)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def _optional_session(node: AnyNode, bearer: _Bearer) -> Holder | None:
    if bearer is None:
        return None
    return await node.database.read(credentials.holder_of, credentials.SESSION, bearer.credentials)


OptionalSession = Annotated[Holder | None, Depends(_optional_session)]


async def _session(session: OptionalSession) -> Holder:
    if session is None:
        raise no_session()
    return session


Session = Annotated[Holder, Depends(_session)]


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


async def bounded_stream(request: Request, limit: int, too_much: Refusal) -> AsyncGenerator[bytes]:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_much
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > limit:
            raise too_much
        yield chunk


async def json_object(request: Request, limit: int = MIB) -> dict[str, Any]:
    chunks = [chunk async for chunk in bounded_stream(request, limit, too_large("body", limit))]
    try:
        body = from_json(b"".join(chunks), allow_inf_nan=False)
    except ValueError as error:
        raise invalid(f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise invalid("The body must be a JSON object.")
    return body


def parse(
    shape: type[W], body: dict[str, Any], node: Node, codes: dict[str, str] | None = None
) -> W:
    """`codes` has the error codes of the fields that have their own."""
    try:
        return shape.from_wire(body, node.decimals)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise bad_field(fault, code=(codes or {}).get(str(fault["loc"][0]))) from None


async def while_connected(request: Request, waiting: Coroutine[Any, Any, T]) -> T:
    """Stop waiting when the caller hangs up, or a dead worker would go on looking live."""

    async def hung_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    answer, hang_up = asyncio.create_task(waiting), asyncio.create_task(hung_up())
    try:
        await asyncio.wait((answer, hang_up), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        hang_up.cancel()
