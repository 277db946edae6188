"""The worker's own HTTP listener, on which clients reach it without the node."""

import ipaddress
import socket
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.routing import BaseRoute, WebSocketRoute
from starlette.websockets import WebSocket
from yarl import URL

from piecework.channels.sockets import AcceptedSocket
from piecework.protocol.errors import InvalidInput
from piecework.runtime.http.connections import Connections, connections_that_fit
from piecework.runtime.http.server import CannotListen, HttpServer, listen, url_of
from piecework.worker.channels.session_limits import MAX_SESSIONS
from piecework.worker.channels.sessions import SessionServer


def bind(address: str) -> socket.socket:
    """Bind HOST:PORT."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and len(port) <= 5):
        raise InvalidInput(f"--listen takes HOST:PORT, such as 0.0.0.0:8403, and not {address!r}.")
    try:
        return listen(host.strip("[]"), int(port))
    except CannotListen as error:
        raise CannotListen(str(error).replace("--port", "--listen")) from None


def url_to_publish(
    listener: socket.socket | None, public_url: str | None, *, is_development: bool
) -> str | None:
    """Return the URL at which clients reach the listener, or None if they would not dial it."""
    if public_url is not None:
        if listener is None:
            raise InvalidInput("--public-url is the address of a listener. Add --listen HOST:PORT.")
        return _checked(public_url)
    if listener is None:
        return None
    host = ipaddress.ip_address(listener.getsockname()[0])
    if host.is_global or (is_development and not host.is_unspecified):
        return url_of(listener)
    return None


def server_for(sessions: SessionServer, routes: Sequence[BaseRoute] = ()) -> HttpServer:
    async def accept(websocket: WebSocket) -> None:
        await websocket.accept()
        await sessions.serve(AcceptedSocket(websocket))

    app = Starlette(routes=[WebSocketRoute("/v1/sessions", accept), *routes])
    return HttpServer(app, Connections(connections_that_fit(MAX_SESSIONS)), websockets=True)


def _checked(text: str) -> str:
    invalid = InvalidInput(
        "--public-url looks like https://worker.example, with no login or query: it is published."
    )
    try:
        url = URL(text)
    except ValueError:
        raise invalid from None
    if url.scheme not in ("http", "https") or not url.host or len(text) > 256:
        raise invalid
    if url.user or url.password or url.query_string or url.fragment:
        raise invalid
    return str(url).rstrip("/")
