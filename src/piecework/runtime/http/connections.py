"""Limits on what connections can hold of a server, against slow, idle and oversized requests.

A full server does not reject a new connection. It closes the one that has kept it waiting the
longest, so that no number of idle or stalled clients keeps out an active one.
"""

import asyncio
import resource
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10
MAX_PIPELINED = 16
MAX_UNREAD_BYTES = 256 * 2**20
# An application waits while its WebSocket is unread, so only replies to pings can reach this.
MAX_UNREAD_WEBSOCKET_BYTES = 2**20
# For a request's whole head to arrive, and for any part of a response to be read.
TIMEOUT_SECS = 30.0
# The database, the RPC endpoints, the blobs and the interpreter have files open too.
_OTHER_FILES = 256


def connections_that_fit(wanted: int) -> int:
    """Raise the limit on open files, and return how many connections fit, with a file each."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(OSError, ValueError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(32, (soft - _OTHER_FILES) // 2)


class Connections:
    """One server's open connections. `dropped` counts those that it closed, by reason."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.dropped: Counter[str] = Counter()
        self._by_activity: OrderedDict[LimitedConnection, None] = OrderedDict()
        self._unread: dict[LimitedConnection, int] = {}

    def __len__(self) -> int:
        return len(self._by_activity)

    def add(self, connection: "LimitedConnection") -> None:
        self._by_activity[connection] = None
        while len(self) > self.most:
            oldest = next(iter(self._by_activity))
            # The new one is waiting for its first request, so this ends.
            if oldest.is_waiting_for_client:
                self.drop(oldest, "too_many_connections")
            else:
                self.touch(oldest)

    def touch(self, connection: "LimitedConnection") -> None:
        if connection in self._by_activity:
            self._by_activity.move_to_end(connection)

    def set_unread(self, connection: "LimitedConnection", size: int) -> None:
        self._unread.pop(connection, None)
        if size:
            self._unread[connection] = size
            while len(self._unread) > 1 and sum(self._unread.values()) > MAX_UNREAD_BYTES:
                self.drop(next(iter(self._unread)), "too_many_unread_answers")

    def drop(self, connection: "LimitedConnection", reason: str) -> None:
        self.dropped[reason] += 1
        self.remove(connection)
        connection.transport.abort()

    def remove(self, connection: "LimitedConnection") -> None:
        self._by_activity.pop(connection, None)
        self._unread.pop(connection, None)


@dataclass(slots=True)
class _Requests:
    """Where one connection's requests stand, as httptools' callbacks report it."""

    unanswered: int = 0
    in_body: bool = False
    head_bytes: int = 0
    """Since the last byte of a body, so that a chunked body's trailers count too."""

    def on_headers_complete(self) -> None:
        self.unanswered, self.head_bytes, self.in_body = self.unanswered + 1, 0, True

    def on_body(self, body: bytes) -> None:
        self.head_bytes = 0

    def on_message_complete(self) -> None:
        self.head_bytes, self.in_body = 0, False


def counting_responses(app: ASGIApp) -> ASGIApp:
    """Wrap `app`, so that a `LimitedConnection` learns when each of its requests is done."""

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        requests = scope["state"].pop(__name__)
        try:
            await app(scope, receive, send)
        finally:
            requests.unanswered -= 1

    return counted


class LimitedConnection(asyncio.Protocol):
    """A protocol in front of uvicorn's, which limits neither heads nor unread responses.

    It finds the bounds of requests with a parser of its own, and so needs nothing of uvicorn's
    protocol but the methods of `asyncio.Protocol`. A WebSocket counts as one long request.
    """

    def __init__(self, connections: Connections, app_state: dict[str, Any], **options: Any) -> None:
        self._connections = connections
        self._requests = _Requests()
        self._parser = HttpRequestParser(self._requests)
        state = app_state | {__name__: self._requests}
        self._http: asyncio.Protocol = HttpToolsProtocol(app_state=state, **options)
        self._is_websocket = False
        self._call_later = asyncio.get_running_loop().call_later
        self._head_timer: asyncio.TimerHandle | None = None
        self._response_timer: asyncio.TimerHandle | None = None

    @property
    def is_waiting_for_client(self) -> bool:
        # A request whose body is still arriving does not count as the server's work.
        is_working = self._requests.unanswered > int(self._requests.in_body)
        return self._response_timer is not None or not is_working

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._expect_head()
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        for timer in filter(None, (self._head_timer, self._response_timer)):
            timer.cancel()
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._connections.touch(self)
        if self._is_websocket:
            self._http.data_received(data)
            if self.transport.get_write_buffer_size() > MAX_UNREAD_WEBSOCKET_BYTES:
                self._connections.drop(self, "answer_unread")
            return
        # In pieces, so that a head is measured whatever the size of a read.
        for start in range(0, len(data), MAX_HEAD_BYTES):
            if not (self.transport.is_closing() or self._is_websocket):
                self._receive(data[start : start + MAX_HEAD_BYTES])

    def pause_writing(self) -> None:
        self._http.pause_writing()
        self._watch_response(None)

    def resume_writing(self) -> None:
        self._http.resume_writing()
        self._connections.touch(self)
        self._connections.set_unread(self, 0)
        if self._response_timer is not None:
            self._response_timer.cancel()
        self._response_timer = None

    def _receive(self, piece: bytes) -> None:
        requests, before = self._requests, self._requests.unanswered
        requests.head_bytes += len(piece)
        with suppress(HttpParserError, HttpParserUpgrade):  # uvicorn responds to these
            self._parser.feed_data(piece)
        if requests.unanswered > before and self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None
        if requests.unanswered > 1 + MAX_PIPELINED:
            self._connections.drop(self, "too_many_pipelined")
            return
        self._http.data_received(piece)
        if (upgraded := self.transport.get_protocol()) not in (self, None):
            # uvicorn has given the transport to its WebSocket protocol. Stay in front of that too.
            self._http, self._is_websocket = cast(asyncio.Protocol, upgraded), True
            self.transport.set_protocol(self)
        elif requests.head_bytes >= MAX_HEAD_BYTES:
            self._connections.drop(self, "head_too_large")
        elif requests.head_bytes and not requests.in_body:
            self._expect_head()

    def _expect_head(self) -> None:
        if self._head_timer is None:
            drop = self._connections.drop
            self._head_timer = self._call_later(TIMEOUT_SECS, drop, self, "head_too_slow")

    def _watch_response(self, before: int | None) -> None:
        unread = self.transport.get_write_buffer_size()
        if unread == before:
            self._connections.drop(self, "answer_unread")
            return
        self._response_timer = self._call_later(TIMEOUT_SECS, self._watch_response, unread)
        self._connections.set_unread(self, unread)
