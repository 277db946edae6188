"""One HTTP exchange with a node, and the rule for trying it again."""

import asyncio
import ipaddress
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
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
# httpx scans its whole queue and pool for each request, so callers queue here instead.
BRIEF_REQUESTS = 16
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


class Http:
    def __init__(self, url: str) -> None:
        base = _parse_url(url)
        self.url = str(base.copy_with(userinfo=b"", query=None)).rstrip("/")
        self._brief = asyncio.Semaphore(BRIEF_REQUESTS)
        self._client = httpx.AsyncClient(
            base_url=base,
            headers={"accept-encoding": "identity"},
            limits=httpx.Limits(
                max_connections=None,
                max_keepalive_connections=None,
                keepalive_expiry=KEEPALIVE_SECS,
            ),
            # Loading certificates is slow, and no redirect is followed from http to https.
            verify=base.scheme == "https",
            trust_env=not _is_loopback(base.host),
        )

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
            async with (
                nullcontext() if held_secs else self._brief,
                self._client.stream(method, path, timeout=timeout, **request) as response,
            ):
                content = bytearray()
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > max_bytes:
                        raise TooLarge(f"The node's answer is longer than {max_bytes:,} bytes.")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise NodeUnreachable(
                f"No node answers at {self.url} ({str(error) or 'timed out'}). "
                "Check the URL, or start one with `piecework dev` or `piecework node`."
            ) from None
        except httpx.TransportError as error:
            lost = OutcomeUnknown if write else NodeUnreachable
            raise lost(f"The node at {self.url} did not answer ({type(error).__name__}).") from None
        return Answer(response.status_code, response.headers, bytes(content))

    async def close(self) -> None:
        await self._client.aclose()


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
