"""The WebSocket routes through which a client reaches a worker that cannot listen.

The worker holds a control socket. For each client the node sends a one-time token on it, the worker
dials back with that token, and the node pipes the two sockets together.
"""

import asyncio
import ipaddress
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from fastapi.security.utils import get_authorization_scheme_param
from starlette.routing import Router, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from piecework.node.auth import credentials
from piecework.node.channels.errors import no_channels
from piecework.node.channels.pipe import Pipe, PipeTotals
from piecework.node.channels.presence import Control, Presence
from piecework.node.cluster.bus import EventBus
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.node.errors import (
    ApiError,
    api_error,
    busy,
    database_unavailable,
    no_session,
    not_found,
    not_registered,
    problem_in,
)
from piecework.node.http.codec import Codec, json_response
from piecework.node.index_view import IndexView
from piecework.node.limits import Limits
from piecework.node.settings import NodeSettings
from piecework.runtime.limits import ConcurrencyLimit, Exceeded, TokenBucket

MAX_CONTROL_SOCKETS = 8
"""For one provider, in each process."""
_TOKEN_BYTES = 32
# Each opening costs the worker a connection and a signature.
_OPENINGS_A_SECOND, _OPENING_BURST = 20, 200


@dataclass(eq=False)
class _Meeting:
    """A client that waits for its worker."""

    worker: asyncio.Future[WebSocket] = field(default_factory=asyncio.Future)
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Tunnel:
    def __init__(
        self,
        database: Database,
        bus: EventBus,
        index: IndexView,
        limits: Limits,
        settings: NodeSettings,
        codec: Codec,
        *,
        is_deployed: bool,
    ) -> None:
        self._database = database
        self._bus = bus
        self._index = index
        self._limits = limits
        self._settings = settings
        self._codec = codec
        self._is_deployed = is_deployed
        self._is_stopping = False
        self._meetings: dict[str, _Meeting] = {}
        self._openings = TokenBucket(_OPENINGS_A_SECOND, _OPENING_BURST)
        # A session's two sockets count as waits, and may take half of those.
        most = min(settings.max_sessions, limits.waits.size // 4)

        def limit(key: str, share: int) -> ConcurrencyLimit:
            # A share shrinks with the total, or one caller could fill a node with few connections.
            scaled = share * most // settings.max_sessions
            return ConcurrencyLimit(most, partial(_too_many, key), scaled)

        self.sessions = limit("provider", settings.max_provider_sessions)
        self._by_address = limit("address", settings.max_address_sessions)
        self._controls = ConcurrencyLimit(
            limits.connections.most, partial(_too_many, "provider"), MAX_CONTROL_SOCKETS
        )
        self.presence = Presence(bus)
        self.totals = PipeTotals()
        self.ends: Counter[str] = Counter()

    def router(self) -> Router:
        handlers = {
            "/v1/providers/{provider_id:int}/sessions": self._serve_client,
            "/v1/tunnel": self._serve_control,
            "/v1/tunnel/{token}": self._serve_dial,
        }
        routes = [WebSocketRoute(path, partial(self._serve, h)) for path, h in handlers.items()]
        return Router(routes, redirect_slashes=False)

    def stop(self) -> None:
        """Turn away the clients that wait for a worker. The server closes the open sockets."""
        self._is_stopping = True
        for meeting in self._meetings.values():
            if not meeting.worker.done():
                meeting.worker.set_exception(_stopping())

    async def _serve(
        self, handler: Callable[[WebSocket], Awaitable[None]], socket: WebSocket
    ) -> None:
        # A socket that the server has closed raises RuntimeError.
        with suppress(WebSocketDisconnect, RuntimeError, OSError):
            try:
                if not self._is_deployed:
                    raise no_channels()
                if self._is_stopping:
                    raise _stopping()
                await handler(socket)
            except ApiError as error:
                await self._deny(socket, error)
            except DatabaseUnavailable:
                await self._deny(socket, database_unavailable())

    async def _serve_client(self, client: WebSocket) -> None:
        settings, address = self._settings, _network_of(client)
        provider_id = client.path_params["provider_id"]
        if not self._openings.take(address):
            raise busy("This address opens sessions too often.", "session_rate")
        operator = await self._connected_operator(provider_id)
        with ExitStack() as held:
            held.enter_context(self.sessions.hold(key=provider_id))
            held.enter_context(self._by_address.hold(key=address))
            held.enter_context(self._limits.waits.hold(2))
            meeting = _Meeting()
            held.callback(meeting.over.set)
            worker = await self._meet(operator, meeting)
            try:
                await worker.accept()
            except (OSError, RuntimeError, WebSocketDisconnect):
                raise _not_dialled() from None
            await client.accept()
            pipe = Pipe(client, worker, self.totals)
            end = await pipe.run(settings.session_idle_secs, settings.session_handshake_secs)
            self.ends[end] += 1

    async def _connected_operator(self, provider_id: int) -> str:
        provider = self._index.catalog.providers.get(provider_id)
        if provider is None or not self.presence.has(provider.operator):
            await self._bus.sync()
        if (provider := self._index.catalog.providers.get(provider_id)) is None:
            self._index.require_ready()
            raise not_found("There is no provider with that id.", "provider_not_found")
        if not self.presence.has(provider.operator):
            message = f"Provider {provider_id} is not connected to this node."
            raise api_error(503, "not_ready", message, "provider_not_connected")
        return provider.operator

    async def _meet(self, operator: str, meeting: _Meeting) -> WebSocket:
        token, settings = secrets.token_bytes(_TOKEN_BYTES), self._settings
        self._meetings[token.hex()] = meeting
        try:
            async with asyncio.timeout(settings.session_handshake_secs):
                url = (settings.process_url or "").encode()
                await self.presence.request_dial(operator, token + url)
                return await meeting.worker
        except TimeoutError:
            self.ends["not_dialled"] += 1
            raise _not_dialled() from None
        finally:
            del self._meetings[token.hex()]

    async def _serve_dial(self, worker: WebSocket) -> None:
        meeting = self._meetings.get(worker.path_params["token"])
        if meeting is None and self._bus.shared:
            message = "This process has no client with that token. Dial again, to reach another."
            raise api_error(421, "not_found", message, "other_process")
        if meeting is None or meeting.worker.done():
            raise not_found("No client is waiting with that token.", "unknown_token")
        meeting.worker.set_result(worker)
        await meeting.over.wait()
        if worker.application_state is WebSocketState.CONNECTING:
            raise not_found("No client is waiting with that token.", "unknown_token")

    async def _serve_control(self, socket: WebSocket) -> None:
        _, token = get_authorization_scheme_param(socket.headers.get("authorization"))
        if (session := await self._database.read(credentials.session_owner, token)) is None:
            raise no_session()
        await self._bus.sync()
        if self._index.catalog.provider_of(session.address) is None:
            self._index.require_ready()
            raise not_registered(session.address)
        with self._controls.hold(key=session.address):
            async with self.presence.holding(session.address) as control:
                await socket.accept()
                sending = asyncio.create_task(_send_tokens(control, socket))
                try:
                    while (await socket.receive())["type"] != "websocket.disconnect":
                        pass
                finally:
                    sending.cancel()

    async def _deny(self, socket: WebSocket, error: ApiError) -> None:
        self._limits.count_rejection(error)
        # WebSocket clients show a rejected handshake's headers, and not its body.
        headers = {"x-error-message": problem_in(error).message}
        headers["x-vorq-retryable"] = str(error.retryable).lower()
        response = json_response(self._codec.body(error.body), error.status, headers)
        await socket.send_denial_response(response)


async def _send_tokens(control: Control, socket: WebSocket) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):
        while True:
            await socket.send_bytes(await control.unsent.get())


def _network_of(socket: WebSocket) -> str:
    """Return the client's address. With IPv6 it is the /64, all of which one machine may have."""
    host = socket.client.host if socket.client else ""
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    return host


def _too_many(key: str, exceeded: Exceeded) -> ApiError:
    who = key if exceeded.per_key else "node"
    message = f"This {who} is at its limit of {exceeded.limit:,} sessions. Try again shortly."
    return busy(message, "too_many_sessions")


def _not_dialled() -> ApiError:
    message = "The provider's worker did not answer in time."
    return api_error(504, "not_ready", message, "provider_timeout")


def _stopping() -> ApiError:
    return api_error(503, "not_ready", "The node is stopping. Try again shortly.", "stopping")
