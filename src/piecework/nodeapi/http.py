"""The HTTP transport to a node. It sends each request once."""

import asyncio
import base64
import io
import ipaddress
import urllib.request
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from piecework.nodeapi.errors import (
    NodeUnreachable,
    OutcomeUnknown,
    ResponseTooLarge,
)
from piecework.protocol.bounded_json import TASK_LIMITS, BadJson, parse_json
from piecework.protocol.errors import InvalidInput

MAX_RESPONSE_BYTES = 32 * 2**20
CONNECT_SECS = 10
RESPONSE_SECS = 60
MAX_SHORT_REQUESTS = 16
SLOWEST_BYTES_A_SECOND = 20_000
# Under the 5 s after which servers commonly drop an idle connection, so a write never races that.
KEEPALIVE_SECS = 3
_NOT_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


@dataclass(frozen=True)
class HttpResponse:
    status: int
    headers: Mapping[str, str]
    content: bytes

    @property
    def retryable(self) -> bool:
        return self.headers.get("x-vorq-retryable") == "true"

    @property
    def retry_after(self) -> float:
        seconds = self.headers.get("retry-after", "")
        return float(seconds) if seconds.isdecimal() else 0

    def json(self) -> Any:
        """Return the body, or None if it is not JSON or has far more values than any listing."""
        try:
            return parse_json(self.content, TASK_LIMITS)
        except BadJson:
            return None


class Http:
    def __init__(self, url: str) -> None:
        self._base = _parse_url(url)
        self.url = str(self._base.with_user(None).with_query(None)).rstrip("/")
        self._short_requests = asyncio.Semaphore(MAX_SHORT_REQUESTS)
        self._session: aiohttp.ClientSession | None = None

    async def exchange(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str | int | float] | None = None,
        headers: Mapping[str, str] | None = None,
        content: bytes = b"",
        write: bool = False,
        held_secs: float = 0,
        max_bytes: int = MAX_RESPONSE_BYTES,
    ) -> HttpResponse:
        """Send one request. One that the node may hold skips the concurrency limit."""
        # A session belongs to a running loop, which the constructor may not have.
        session = self._session = self._session or session_for(self._base)
        timeout = RESPONSE_SECS + held_secs + len(content) / SLOWEST_BYTES_A_SECOND
        try:
            async with nullcontext() if held_secs else self._short_requests:
                if session.closed:
                    raise NodeUnreachable(f"The connection to {self.url} was closed.")
                async with asyncio.timeout(timeout):
                    response = await session.request(
                        method,
                        self.url + path,
                        params=params,
                        headers=headers,
                        data=body_of(content),
                        allow_redirects=False,
                    )
                async with response:
                    return await _read(response, max_bytes)
        except _NOT_SENT as error:
            cause = getattr(error, "os_error", error)
            raise NodeUnreachable(
                f"No node answers at {self.url} ({type(cause).__name__}). "
                "Check the URL, or start one with `piecework dev` or `piecework node`."
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            lost = OutcomeUnknown if write else NodeUnreachable
            raise lost(f"The node at {self.url} did not answer ({type(error).__name__}).") from None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


def session_for(
    base: URL, socket_factory: aiohttp.SocketFactoryType | None = None
) -> aiohttp.ClientSession:
    """Return an HTTP session for one server, with no connection limit and no read timeout."""
    headers = {"accept-encoding": "identity"}
    if base.user or base.password:
        login = f"{base.user or ''}:{base.password or ''}".encode()
        headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
    # Looked up once. aiohttp's `trust_env` would do it in a thread for each request.
    host, proxies = base.host or "", urllib.request.getproxies()
    direct = _is_loopback(host) or urllib.request.proxy_bypass(host)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=KEEPALIVE_SECS, socket_factory=socket_factory
        ),
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECS),
        headers=headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        proxy=None if direct else proxies.get(base.scheme) or proxies.get("all"),
    )


def body_of(content: bytes | None) -> io.BytesIO | bytes | None:
    """Return a request body. A large one is streamed, so as not to block the event loop."""
    return io.BytesIO(content) if content and len(content) > 2**20 else content or None


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> HttpResponse:
    content = bytearray()
    while not response.content.at_eof():
        async with asyncio.timeout(RESPONSE_SECS):
            content += await response.content.readany()
        if len(content) > max_bytes:
            raise ResponseTooLarge(f"The node's response is longer than {max_bytes:,} bytes.")
    return HttpResponse(response.status, response.headers, bytes(content))


def _parse_url(text: str) -> URL:
    invalid = InvalidInput("A node's URL looks like https://node.example or http://127.0.0.1:8402.")
    try:
        url = URL(text.strip())
    except ValueError:
        raise invalid from None
    if url.scheme not in ("http", "https") or not url.host:
        raise invalid
    return url


def is_loopback_url(url: str) -> bool:
    return _is_loopback(_parse_url(url).host or "")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
