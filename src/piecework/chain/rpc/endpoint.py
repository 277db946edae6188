"""One JSON-RPC endpoint. It keeps its URL, which often holds an API key, to itself."""

import asyncio
import re
from typing import Any

import aiohttp
from pydantic_core import to_json
from yarl import URL

from piecework.chain.errors import (
    ChainError,
    ChainUnreachable,
    RateLimited,
    Reverted,
    RpcError,
    printable,
    unreachable,
)
from piecework.chain.rpc.failover import EndpointHealth
from piecework.protocol.bounded_json import RPC_LIMITS, BadJson, TooManyValues, parse_json
from piecework.protocol.errors import InvalidInput

MAX_RESPONSE_BYTES = 256 * 2**20
_CONNECTIONS = 16
_REVERTED = 3
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
# Shorter parts of a URL are words such as "v2" and "eth", which messages need.
_SHORTEST_SECRET = 8
# Some services say it under HTTP 200, with a code that also means a range that is too wide.
_RATE_LIMIT = re.compile(
    r"(?!.*revert).*(rate.?limit|too many requests|request (count|rate|limit) (exceeded|reached))",
    re.IGNORECASE,
)


class Endpoint(EndpointHealth):
    def __init__(self, number: int, url: URL, timeout: float) -> None:
        super().__init__(number)
        self.requests = 0
        self.responses = 0
        self.failures = 0
        self._url = url
        self._secrets = _secrets_in(url)
        self._timeout = timeout
        self._http: aiohttp.ClientSession | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        if self._http is not None:
            await self._http.close()

    async def call(self, method: str, *params: object) -> Any:
        self.requests += 1
        try:
            return await self._call(method, params)
        except ChainUnreachable:
            self.failures += 1
            raise

    def stop_waiting(self) -> None:
        """Fail the requests that are under way, so that they can be made elsewhere."""
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def _call(self, method: str, params: tuple[object, ...]) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response, body = await self._post(request)
        self.responses += 1
        try:
            parsed = parse_json(body, RPC_LIMITS)
        except TooManyValues as error:
            raise RpcError(413, f"its response {error.cause}") from None
        except BadJson:
            parsed = None
        if not isinstance(parsed, dict):
            parsed = {}
        if "result" in parsed and not parsed.get("error") and response.status < 300:
            return parsed["result"]
        raise self._failure(response, parsed.get("error"))

    async def _post(self, request: object) -> tuple[aiohttp.ClientResponse, bytearray]:
        if self._closed:
            raise unreachable("the connection was closed")
        # A session belongs to a running loop, which the constructor may not have.
        self._http = self._http or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            timeout=aiohttp.ClientTimeout(),
            headers={"content-type": "application/json"},
            trust_env=self._url.host not in _LOOPBACK,
        )
        body, wait = to_json(request), asyncio.timeout(self._timeout)
        self._waits.add(wait)
        try:
            async with wait, self._http.post(self._url, data=body, allow_redirects=False) as reply:
                return reply, await _read(reply)
        except TimeoutError:
            cause = f"no response in {self._timeout:g} s" if wait.when() else "no response"
        except aiohttp.ClientConnectorError as error:
            cause = type(error.os_error).__name__
        except (aiohttp.ClientError, OSError) as error:
            cause = type(error).__name__
        finally:
            self._waits.discard(wait)
        # Raised outside the handlers, because those errors hold the URL.
        raise unreachable(cause)

    def _failure(self, response: aiohttp.ClientResponse, error: object) -> ChainError:
        status = response.status
        fields = error if isinstance(error, dict) else {"message": error}
        code = given if isinstance(given := fields.get("code"), int) else status
        # Anybody's contract may revert with such words.
        says_so = code != _REVERTED and _RATE_LIMIT.match(str(fields.get("message")))
        if 429 in (status, code) or says_so:
            wait = response.headers.get("retry-after", "")
            return RateLimited(float(wait) if wait.isdecimal() else None)
        if status in (401, 403):
            return unreachable(f"it denied access with HTTP {status}")
        if status in (502, 503, 504):
            return unreachable(f"HTTP {status}")
        if not error:
            if status in (400, 413):
                return RpcError(status, f"HTTP {status}")
            return unreachable(f"HTTP {status} with no JSON-RPC response")

        message = self._redacted(str(fields.get("message")))
        details = str(fields.get("data"))
        if code == _REVERTED or "revert" in (message + details).lower():
            # Clients give the data bare, after a word, or inside an object. Hardhat's has other
            # hex before it: a transaction's hash, or an address in the reason.
            if isinstance(inner := fields.get("data"), dict) and "data" in inner:
                details = str(inner["data"])
            data = found[1] if (found := re.search("0x([0-9a-fA-F]*)", details)) else ""
            return Reverted(bytes.fromhex(data[: len(data) // 2 * 2]), message)
        return RpcError(code, message)

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "…")
        return printable(text)


def parse_urls(text: str) -> list[URL]:
    """Return the URLs in `text`, which white space separates."""
    words = text.split() or [""]
    urls = []
    for number, word in enumerate(words, 1):
        name = f"RPC URL {number}" if len(words) > 1 else "The RPC URL"
        if re.search(r"[,;](https?://|$)", word):
            raise InvalidInput(f"{name} is followed by punctuation: separate URLs with spaces.")
        try:
            url = URL(word)
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InvalidInput(f"{name} is not a valid http:// or https:// URL.")
        urls.append(url)
    return urls


def _secrets_in(url: URL) -> list[str]:
    """Return the parts of a URL that an endpoint might echo in an error, longest first."""
    parts = {str(url), url.host, url.user, *url.parts, *url.query.values()}
    secrets = {part for part in parts if part and len(part) >= _SHORTEST_SECRET}
    return sorted(secrets | ({url.password} if url.password else set()), key=len, reverse=True)


async def _read(response: aiohttp.ClientResponse) -> bytearray:
    """Return the body, counted after decompression. Past the limit, a smaller request may do."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            raise RpcError(413, f"its response is longer than {MAX_RESPONSE_BYTES:,} bytes")
    return body
