"""Bounds what connections can hold of a server before, and after, it works on their requests.

A full server does not turn a new connection away. It closes the one that has kept it waiting the
longest, so that no number of idle or stalled callers keeps out one that has something to say.
"""

import asyncio
import resource
from collections import Counter, OrderedDict
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10
MAX_PIPELINED = 16
MAX_UNREAD_BYTES = 256 * 2**20
# For a whole head to arrive, and for any of an answer to be read.
PATIENCE_SECS = 30.0
# The database, the RPC endpoints, the blobs and the interpreter have files open too.
_OTHER_FILES = 256


def connections_that_fit(wanted: int) -> int:
    """Raises this process's limit on open files as far as needed. A connection may open one."""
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
    """One server's. `dropped` counts those that it closed, by reason."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.dropped: Counter[str] = Counter()
        self._by_silence: OrderedDict[Connection, None] = OrderedDict()
        self._unread: dict[Connection, int] = {}

    def __len__(self) -> int:
        return len(self._by_silence)

    def add(self, connection: "Connection") -> None:
        self._by_silence[connection] = None
        while len(self) > self.most:
            oldest = next(iter(self._by_silence))
            # The new one is waiting for its head, so this ends.
            if oldest.awaits_its_caller:
                self.drop(oldest, "too_many_connections")
            else:
                self.heard(oldest)

    def heard(self, connection: "Connection") -> None:
        if connection in self._by_silence:
            self._by_silence.move_to_end(connection)

    def note_unread(self, connection: "Connection", size: int) -> None:
        self._unread.pop(connection, None)
        if size:
            self._unread[connection] = size
            while len(self._unread) > 1 and sum(self._unread.values()) > MAX_UNREAD_BYTES:
                self.drop(next(iter(self._unread)), "too_many_unread_answers")

    def drop(self, connection: "Connection", reason: str) -> None:
        self.dropped[reason] += 1
        self.remove(connection)
        connection.transport.abort()

    def remove(self, connection: "Connection") -> None:
        self._by_silence.pop(connection, None)
        self._unread.pop(connection, None)


class Connection(HttpToolsProtocol):
    """uvicorn sets no limit on a head's size or time, nor on how long an answer may lie unread."""

    def __init__(self, *args: Any, among: Connections, **options: Any) -> None:
        super().__init__(*args, **options)
        self._among = among
        # Since the last byte of a body, so that a chunked body's trailers count too.
        self._head_bytes = 0
        self._in_body = False
        self._head_timer: asyncio.TimerHandle | None = None
        self._answer_timer: asyncio.TimerHandle | None = None

    @property
    def awaits_its_caller(self) -> bool:
        cycle = self.cycle
        if cycle is None or cycle.response_complete or self._answer_timer is not None:
            return True
        # With a pipeline, `cycle` is the last request and the server is working on the first.
        return bool(cycle.more_body) and not self.pipeline

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()
        self._among.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._among.remove(self)
        for timer in (self._head_timer, self._answer_timer):
            if timer is not None:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._among.heard(self)
        # In pieces, so that a head is measured whatever the size of a read.
        for start in range(0, len(data), MAX_HEAD_BYTES):
            piece = data[start : start + MAX_HEAD_BYTES]
            if self.transport.is_closing():
                return
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self._among.drop(self, "head_too_large")
            elif self._head_bytes and not self._in_body:
                self._expect_head()

    def on_headers_complete(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes, self._in_body = None, 0, True
        if len(self.pipeline) >= MAX_PIPELINED and not self.transport.is_closing():
            self._among.drop(self, "too_many_pipelined")
        if not self.transport.is_closing():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._in_body = 0, False
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_answer(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._among.heard(self)
        self._among.note_unread(self, 0)
        if self._answer_timer is not None:
            self._answer_timer.cancel()
        self._answer_timer = None

    def _expect_head(self) -> None:
        if self._head_timer is None:
            drop = self._among.drop
            self._head_timer = self.loop.call_later(PATIENCE_SECS, drop, self, "head_too_slow")

    def _watch_answer(self, before: int | None) -> None:
        unread = self.transport.get_write_buffer_size()
        if unread == before:
            self._among.drop(self, "answer_unread")
            return
        self._answer_timer = self.loop.call_later(PATIENCE_SECS, self._watch_answer, unread)
        self._among.note_unread(self, unread)
