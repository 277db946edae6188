"""Reading a request: its session, its page, and a body that is bounded before it is parsed."""

from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from piecework.node.app import Node
from piecework.node.auth import credentials
from piecework.node.auth.credentials import SessionOwner
from piecework.node.errors import no_session
from piecework.node.http.bodies import KIB as KIB
from piecework.node.http.bodies import MIB as MIB
from piecework.node.http.paging import DEFAULT_PAGE as DEFAULT_PAGE
from piecework.node.http.paging import Page as Page
from piecework.node.http.paging import Paged as Paged
from piecework.protocol.wire.base import Wire

T = TypeVar("T")
W = TypeVar("W", bound=Wire)


async def _node(request: Request) -> Node:
    node: Node = request.app.state.node
    return node


AnyNode = Annotated[Node, Depends(_node)]


async def _ready_node(node: AnyNode) -> Node:
    node.index.require_ready()
    return node


ReadyNode = Annotated[Node, Depends(_ready_node)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def _optional_session(node: AnyNode, bearer: _Bearer) -> SessionOwner | None:
    if bearer is None:
        return None
    return await node.database.read(credentials.session_owner, bearer.credentials)


OptionalSession = Annotated[SessionOwner | None, Depends(_optional_session)]


async def _session(session: OptionalSession) -> SessionOwner:
    if session is None:
        raise no_session()
    return session


Session = Annotated[SessionOwner, Depends(_session)]


async def json_object(request: Request, limit: int = MIB) -> dict[str, Any]:
    node: Node = request.app.state.node
    return await node.callers.read_json(request, limit)


def parse(
    shape: type[W], body: dict[str, Any], node: Node, codes: dict[str, str] | None = None
) -> W:
    return node.codec.parse(shape, body, codes)
