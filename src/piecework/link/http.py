"""One HTTP exchange with a node, and the rule for trying it again."""

import asyncio
import ipaddress
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import httpx
from pydantic_core import from_json

from piecework.link.errors import NodeError, NodeUnreachable, OutcomeUnknown, TooLarge
from piecework.protocol.errors import InvalidInput

T = TypeVar("T")

MAX_ANSWER_BYTES = 32 * 2**20
ATTEMPTS = 4
CONNECT_SECS = 10
ANSWER_SECS = 60
BRIEF_REQUESTS = 16
IDLE_CONNECTIONS = 64
# Under the 5 s after which servers commonly drop an idle connection, so a write never races that.
KEEPALIVE_SECS = 3


@dataclass(frozen=True)
class Answer:
    status: int
    headers: httpx.Headers
    content: bytes

    @property
    def retryable(self) -> bool:
        return bool(self.headers.get("x-vorq-retryable") == "true")

    def json(self) -> Any:
        """None if it is not JSON."""
        try:
            return from_json(self.content)
        except ValueError:
            return None


class Connections:
    """A pool of httpx clients that each serve one request at a time.

    httpx's own pool is scanned whole for each request, and never gets back a connection whose
    request was cancelled at the wrong moment, as long polls often are.
    """

    def __init__(self, base: httpx.URL) -> None:
        self._new = partial(
            httpx.AsyncClient,
            base_url=base,
            headers={"accept-encoding": "identity"},
            limits=httpx.Limits(keepalive_expiry=KEEPALIVE_SECS),
            # Loading certificates is slow, and no redirect is followed from http to https.
            verify=httpx.create_ssl_context(verify=base.scheme == "https"),
            trust_env=not _is_loopback(base.host),
        )
        self._idle: list[httpx.AsyncClient] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    @contextmanager
    def borrowed(self) -> Iterator[httpx.AsyncClient]:
        client = self._idle.pop() if self._idle else self._new()
        reusable = False
        try:
            yield client
            reusable = not self._closed and len(self._idle) < IDLE_CONNECTIONS
        finally:
            if reusable:
                self._idle.append(client)
            else:
                self._discard(client)

    async def close(self) -> None:
        self._closed = True
        while self._idle:
            self._discard(self._idle.pop())
        await asyncio.gather(*self._closing)

    def _discard(self, client: httpx.AsyncClient) -> None:
        closing = asyncio.create_task(client.aclose())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


class Http:
    def __init__(self, url: str) -> None:
        base = _parse_url(url)
        self.url = str(base.copy_with(userinfo=b"", query=None)).rstrip("/")
        self._brief = asyncio.Semaphore(BRIEF_REQUESTS)
        self._connections = Connections(base)

    async def exchange(
        self,
        method: str,
        path: str,
        *,
        write: bool = False,
        held_secs: float = 0,
        max_bytes: int = MAX_ANSWER_BYTES,
        **request: Any,
    ) -> Answer:
        """A request that the node may hold for `held_secs` takes no other request's turn."""
        timeout = httpx.Timeout(ANSWER_SECS + held_secs, connect=CONNECT_SECS)
        try:
            async with nullcontext() if held_secs else self._brief:
                with self._connections.borrowed() as client:
                    async with client.stream(method, path, timeout=timeout, **request) as response:
                        return await _read(response, max_bytes)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise NodeUnreachable(
                f"No node answers at {self.url} ({str(error) or 'timed out'}). "
                "Check the URL, or start one with `piecework dev` or `piecework node`."
            ) from None
        except httpx.TransportError as error:
            lost = OutcomeUnknown if write else NodeUnreachable
            raise lost(f"The node at {self.url} did not answer ({type(error).__name__}).") from None

    async def close(self) -> None:
        await self._connections.close()


def backoff(first: float = 0.1, most: float = 5.0) -> Iterator[float]:
    """Pauses that double, with jitter so that callers who failed together return apart."""
    pause = first
    while True:
        yield pause * random.uniform(0.75, 1.25)
        pause = min(2 * pause, most)


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Try again only after failures that are known to have changed nothing."""
    pauses = backoff()
    for _ in range(ATTEMPTS - 1):
        try:
            return await attempt()
        except NodeUnreachable:
            pass
        except NodeError as error:
            if not error.retryable:
                raise
        await asyncio.sleep(next(pauses))
    return await attempt()


async def _read(response: httpx.Response, max_bytes: int) -> Answer:
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > max_bytes:
            raise TooLarge(f"The node's answer is longer than {max_bytes:,} bytes.")
    return Answer(response.status_code, response.headers, bytes(content))


def _parse_url(text: str) -> httpx.URL:
    problem = InvalidInput("A node's URL looks like https://node.example or http://127.0.0.1:8402.")
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        raise problem from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65_535:
        raise problem
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
