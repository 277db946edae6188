"""A load generator for chat completions, light enough to share two cores with what it measures."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from _model import TOKEN, TOKENS
from _stack import MODEL
from httptools import HttpResponseParser

PROMPT = "Say something in forty words or so."
CALL_SECS = 120

_CONTENT = TOKEN.strip().encode()
_KEPT_BYTES = 4096


@dataclass(frozen=True)
class Target:
    port: int
    key: str = "none"

    def request(self, prompt: str = PROMPT, tokens: int = TOKENS, *, stream: bool = False) -> bytes:
        messages = [{"role": "user", "content": prompt}]
        body = json.dumps(
            {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": stream}
        )
        return (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1:{self.port}\r\n"
            f"authorization: Bearer {self.key}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\n\r\n{body}"
        ).encode()

    @asynccontextmanager
    async def callers(self, count: int) -> AsyncIterator[list["Caller"]]:
        connect, opened = asyncio.get_running_loop().create_connection, []
        try:
            for _ in range(count):
                opened.append(await connect(Caller, "127.0.0.1", self.port))
            yield [caller for _, caller in opened]
        finally:
            for transport, _ in opened:
                transport.close()


class Caller(asyncio.Protocol):
    """One connection, which makes one call at a time. A call that fails ends the benchmark."""

    def __init__(self) -> None:
        self.tail, self.received = b"", 0
        self._parser = HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    async def call(self, request: bytes) -> float:
        """Return the seconds until the first token arrived, once the whole response has."""
        self.tail, self.received, self._first_token = b"", 0, None
        self._done = asyncio.get_running_loop().create_future()
        started = time.perf_counter()
        self._write(request)
        await self._done
        if self._status != 200 or self._first_token is None or b'"error"' in self.tail:
            raise RuntimeError(f"A call failed with {self._status}: {self.tail[-600:].decode()}")
        return self._first_token - started

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._write = transport.write

    def connection_lost(self, exc: Exception | None) -> None:
        if self._done is not None and not self._done.done():
            self._done.set_exception(ConnectionError("The server closed a connection."))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.received += len(body)
        self.tail = (self.tail + body)[-_KEPT_BYTES:]
        if self._first_token is None and _CONTENT in body:
            self._first_token = time.perf_counter()

    def on_message_complete(self) -> None:
        self._status = self._parser.get_status_code()
        if not self._done.done():
            self._done.set_result(None)
