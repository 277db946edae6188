"""A JSON-RPC client that keeps its URL, which often holds an API key, to itself."""

import asyncio
import json
import logging
import re
from contextvars import ContextVar
from typing import Any, Self

import httpx

from piecework.chain.compiled import error_name, revert_reason
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.ids import from_hex, to_hex

_CONNECTIONS = 16
_LONGEST_MESSAGE = 300
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
# Shorter parts of a URL are words such as "v2" and "eth", which messages need.
_SHORTEST_SECRET = 8

# The HTTP libraries log where they connect. Their records are dropped during our calls alone.
_calling: ContextVar[bool] = ContextVar("calling", default=False)
for _logger in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
    logging.getLogger(_logger).addFilter(lambda _record: not _calling.get())


class ChainError(PieceworkError):
    """The chain did not do what was asked."""


class ChainUnreachable(ChainError):
    """No answer came. The request may or may not have been carried out."""


class RateLimited(ChainUnreachable):
    def __init__(self, retry_after: float | None = None) -> None:
        super().__init__("The chain's RPC endpoint is limiting our requests: try again shortly.")
        self.retry_after = retry_after


class RpcError(ChainError):
    """The endpoint refused the request."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"The chain's RPC endpoint refused a request: {message} (code {code})")
        self.code = code
        self.message = message


class Reverted(ChainError):
    """The call ran, and a contract refused it."""

    def __init__(self, data: bytes, message: str | None = None) -> None:
        self.data = data
        self.name = error_name(data)
        unnamed = f"unknown error {to_hex(data[:4])}" if data else message or "no reason given"
        self.message = _printable(revert_reason(data) or unnamed)
        super().__init__(f"The contract refused the call: {self.message}")


class Rpc:
    def __init__(self, url: str, *, timeout: float = 20.0) -> None:
        self._url = _parse_url(url)
        self._secrets = _secrets_in(self._url)
        self._timeout = timeout
        # httpx's own queue for connections takes quadratic time.
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._requests: set[asyncio.Task[httpx.Response | str]] = set()
        self._http = httpx.AsyncClient(
            timeout=2 * timeout,
            limits=httpx.Limits(max_connections=_CONNECTIONS),
            headers={"content-type": "application/json"},
            # Loading certificates is slow, and no redirect is followed from http to https.
            verify=self._url.scheme == "https",
            trust_env=self._url.host not in _LOOPBACK,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        await self._http.aclose()

    async def call(self, method: str, *params: object) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = await self._post(json.dumps(request))
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            answer = {}
        if "result" in answer and not answer.get("error") and response.is_success:
            return answer["result"]
        raise self._failure(response, answer.get("error"))

    async def _post(self, body: str) -> httpx.Response:
        # A request that is cancelled midway can keep its place in httpx's pool for ever, so a
        # request is left to finish when its caller gives up.
        try:
            async with asyncio.timeout(self._timeout):
                await self._slots.acquire()
                request = asyncio.create_task(self._exchange(body))
                self._requests.add(request)
                request.add_done_callback(self._finished)
                outcome = await asyncio.shield(request)
        except TimeoutError:
            outcome = f"no answer in {self._timeout:g} s"
        if isinstance(outcome, str):
            raise _unreachable(outcome)
        return outcome

    async def _exchange(self, body: str) -> httpx.Response | str:
        """The response, or why there is none. httpx's errors hold the URL, so they end here."""
        _calling.set(True)
        try:
            return await self._http.post(self._url, content=body)
        except (httpx.HTTPError, OSError) as error:
            return self._redacted(str(error)) or type(error).__name__

    def _finished(self, request: asyncio.Task[httpx.Response | str]) -> None:
        self._requests.discard(request)
        self._slots.release()

    def _failure(self, response: httpx.Response, error: object) -> ChainError:
        status = response.status_code
        fields = error if isinstance(error, dict) else {"message": error}
        code = given if isinstance(given := fields.get("code"), int) else status
        if 429 in (status, code):
            wait = response.headers.get("retry-after", "")
            return RateLimited(float(wait) if wait.isdecimal() else None)
        if status in (401, 403):
            return _unreachable(f"it refused access with HTTP {status}")
        if not error:
            if status in (400, 413):
                return RpcError(status, f"HTTP {status}")
            return _unreachable(f"HTTP {status} with no JSON-RPC answer")

        message = self._redacted(str(fields.get("message")))
        details = str(fields.get("data"))
        if code == 3 or "revert" in (message + details).lower():
            # Clients give the data bare, after a word, or inside an object.
            data = re.search(r"0x(?:[0-9a-fA-F]{2})*", details)
            return Reverted(from_hex(data[0]) if data else b"", message)
        return RpcError(code, message)

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "…")
        return _printable(text)


def _unreachable(cause: str) -> ChainUnreachable:
    return ChainUnreachable(
        f"The chain's RPC endpoint cannot be reached ({cause.rstrip('.')}). Check that it is "
        "running and that its URL is right; `piecework dev` starts a local one."
    )


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InvalidInput("The RPC URL is not a valid http:// or https:// URL.")
    return url


def _secrets_in(url: httpx.URL) -> list[str]:
    """What an endpoint might repeat in a message, longest first."""
    parts = {str(url), url.host, url.username, *url.path.split("/"), *url.params.values()}
    secrets = {part for part in parts if len(part) >= _SHORTEST_SECRET} | {url.password}
    return sorted(secrets - {""}, key=len, reverse=True)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:_LONGEST_MESSAGE])
