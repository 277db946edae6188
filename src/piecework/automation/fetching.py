"""Fetches JSON from untrusted URLs, with a host allowlist against SSRF."""

import asyncio
import json
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import accumulate

import aiohttp
from yarl import URL

from piecework.protocol.bounded_json import REQUEST_LIMITS, TooManyValues, check_limits
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.runtime.tasks import cancel_all

TIMEOUT = 5.0
LARGEST_DOCUMENT = 1 << 20
DEEPEST_NESTING = 100

_CONNECTIONS = 256
# yarl raises the second for some, such as http://[]@.
_BAD_URL = (ValueError, IndexError)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")
_HEADERS = {"Accept": "application/json", "Accept-Encoding": "identity"}


class NoValue(PieceworkError):
    """An outside value is unavailable. The message never holds what the server sent."""


class Fetcher:
    """An HTTP client limited to `hosts`: names or addresses (ports 80 and 443), or `host:port`."""

    def __init__(self, hosts: Iterable[str], timeout: float = TIMEOUT) -> None:
        self._allowed = {_parse_host(host) for host in hosts}
        self._timeout = timeout
        self._http: aiohttp.ClientSession | None = None
        self._requests: dict[URL, asyncio.Task[object]] = {}

    async def aclose(self) -> None:
        await cancel_all(self._requests.values())
        if self._http is not None:
            await self._http.close()

    def _check(self, text: str) -> URL:
        """Return the URL if it may be fetched, or raise NoValue."""
        try:
            url = URL(text)
            host, port = url.raw_host, None if url.port in (80, 443) else url.port
        except _BAD_URL:
            raise NoValue("its URL is not valid") from None
        if url.scheme not in ("http", "https") or not host:
            raise NoValue("its URL is not an http:// or https:// one")
        if self._allowed.isdisjoint({(host, port), (host, url.port)}):
            named = url.host_subcomponent if port is None else f"{url.host_subcomponent}:{port}"
            raise NoValue(f"its host is not listed (--allow-host {named})")
        return url

    async def fetch(self, text: str) -> object:
        """Return the document, with every number a Decimal. Concurrent callers share a request."""
        url = self._check(text)
        if url not in self._requests:
            self._requests[url] = asyncio.create_task(self._document(url))
            self._requests[url].add_done_callback(lambda _: self._requests.pop(url))
        return await asyncio.shield(self._requests[url])

    async def _document(self, url: URL) -> object:
        try:
            body = await self._download(url)
        except TimeoutError:
            raise NoValue(f"{url.host} did not answer within {self._timeout:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NoValue(f"{url.host} cannot be reached ({type(error).__name__})") from None
        try:
            return parse_exactly(body)
        except TooManyValues as error:
            raise NoValue(f"the answer of {url.host} {error.cause}") from None
        except (ValueError, ArithmeticError):
            raise NoValue(f"{url.host} did not answer with JSON, or nested it too deeply") from None

    async def _download(self, url: URL) -> bytearray:
        # No proxy, .netrc or cookie of the operator's goes with it, and nothing is inflated.
        self._http = self._http or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers=_HEADERS,
        )
        async with self._http.get(url, allow_redirects=False) as response:
            if response.status != 200:
                note = ", and redirects are not followed" if 300 <= response.status < 400 else ""
                raise NoValue(f"{url.host} answered with HTTP {response.status}{note}")
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > LARGEST_DOCUMENT:
                    raise NoValue(f"{url.host} sent more than {LARGEST_DOCUMENT:,} bytes")
            return body


def parse_exactly(body: bytes | bytearray) -> object:
    """Return the document with each number a Decimal, which `parse_json` would round."""
    check_limits(body, REQUEST_LIMITS)
    text = body.decode("utf-8-sig")
    # eth-account lifts the recursion limit so far that deep nesting would overflow the C stack.
    brackets = _BRACKET.findall(_STRING.sub("", text))
    if max(accumulate(1 if each in "[{" else -1 for each in brackets), default=0) > DEEPEST_NESTING:
        raise ValueError("nested too deeply")
    return json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=Decimal)


def _parse_host(text: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{text.strip()}")
        if url.raw_host and not (set(text) & set("/@?#*, ")):
            return url.raw_host, url.explicit_port
    except _BAD_URL:
        pass
    # The text is not repeated: it may be a URL with a key in it.
    raise InvalidInput("A host is listed as api.example.com or 127.0.0.1:8080, with nothing else.")
