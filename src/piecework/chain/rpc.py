"""A JSON-RPC client that keeps its URL, which often holds an API key, to itself."""

import re
from typing import Any, Self

import aiohttp
from pydantic_core import from_json, to_json
from yarl import URL

from piecework.chain.compiled import error_name, revert_reason
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.ids import to_hex

_CONNECTIONS = 16
_LONGEST_MESSAGE = 300
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
# Shorter parts of a URL are words such as "v2" and "eth", which messages need.
_SHORTEST_SECRET = 8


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
        self._http: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._http is not None:
            await self._http.close()

    async def call(self, method: str, *params: object) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response, body = await self._post(request)
        try:
            answer = from_json(body)
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            answer = {}
        if "result" in answer and not answer.get("error") and response.status < 300:
            return answer["result"]
        raise self._failure(response, answer.get("error"))

    async def _post(self, request: object) -> tuple[aiohttp.ClientResponse, bytes]:
        # A session belongs to a running loop, which the constructor may not have.
        self._http = self._http or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            headers={"content-type": "application/json"},
            trust_env=self._url.host not in _LOOPBACK,
        )
        try:
            if self._http.closed:
                raise ConnectionError("the connection was closed")
            body = to_json(request)
            async with self._http.post(self._url, data=body, allow_redirects=False) as response:
                return response, await response.read()
        except TimeoutError:
            cause = f"no answer in {self._timeout:g} s"
        except aiohttp.ClientConnectorError as error:
            cause = type(error.os_error).__name__
        except (aiohttp.ClientError, OSError) as error:
            cause = type(error).__name__
        # Raised outside the handlers, because those errors hold the URL.
        raise _unreachable(cause)

    def _failure(self, response: aiohttp.ClientResponse, error: object) -> ChainError:
        status = response.status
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
            data = found[1] if (found := re.search("0x([0-9a-fA-F]*)", details)) else ""
            return Reverted(bytes.fromhex(data[: len(data) // 2 * 2]), message)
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


def _parse_url(text: str) -> URL:
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidInput("The RPC URL is not a valid http:// or https:// URL.")
    return url


def _secrets_in(url: URL) -> list[str]:
    """What an endpoint might repeat in a message, longest first."""
    parts = {str(url), url.host, url.user, *url.parts, *url.query.values()}
    secrets = {part for part in parts if part and len(part) >= _SHORTEST_SECRET}
    return sorted(secrets | ({url.password} if url.password else set()), key=len, reverse=True)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:_LONGEST_MESSAGE])
