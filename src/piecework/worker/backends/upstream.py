"""The HTTP side of an OpenAI-compatible server: its URL, its key, and one exchange with it."""

import re
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx
from pydantic_core import from_json

from piecework.link.http import CONNECT_SECS, Connections
from piecework.protocol.errors import InvalidInput
from piecework.worker.backends.base import Refusal

MAX_RESPONSE_BYTES = 64 * 2**20
_TRANSIENT = frozenset({408, 429, 500, 502, 503, 504, 529})


@dataclass(frozen=True)
class Outcome:
    status: int
    """0 if there was no answer."""
    summary: str
    """Completes "The server …". It never quotes the server, whose words may hold a secret."""
    body: Any = None
    retry_after: float | None = None

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def may_pass(self) -> bool:
        return self.status == 0 or self.status in _TRANSIENT


class Upstream:
    def __init__(self, url: str, api_key: str) -> None:
        if not re.fullmatch("[!-~]*", api_key):
            raise InvalidInput("The back end's API key has a space or an unusual character in it.")
        self._base = base_of(url)
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"

    def open(self) -> None:
        self._connections = Connections(self._base)

    async def close(self) -> None:
        await self._connections.close()

    async def exchange(
        self, route: str, content: bytes | None = None, timeout: float | None = None
    ) -> Outcome:
        """A POST if there is `content`, and else a GET."""
        request: dict[str, Any] = {
            "method": "GET" if content is None else "POST",
            "url": self._base.copy_with(path=f"{self._base.path}/{route}"),
            "content": content,
            "headers": self._headers,
            "timeout": httpx.Timeout(timeout, connect=CONNECT_SECS),
        }
        try:
            with self._connections.borrowed() as client:
                async with client.stream(**request) as response:
                    body = await _read_json(response)
        except httpx.HTTPError as error:
            return Outcome(0, f"gave no answer ({type(error).__name__})")
        pause = retry_after(response.headers.get("retry-after", ""), time.time())
        return Outcome(response.status_code, f"answered {response.status_code}", body, pause)


def base_of(text: str) -> httpx.URL:
    """`/v1` is added unless the path names a version already, as `/v1beta/openai` does."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65_535:
        raise InvalidInput("The back end's URL must look like http://127.0.0.1:8000/v1.")
    if url.userinfo:
        raise InvalidInput("Put the back end's key in an environment variable, and not in its URL.")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/embeddings")
    return url.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1")


def retry_after(header: str, now: float) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    try:
        date = parsedate_tz(header)
        return None if date is None else max(0.0, mktime_tz(date) - now)
    except (ValueError, OverflowError):
        return None


async def _read_json(response: httpx.Response) -> Any:
    """None if the body is not JSON."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            raise Refusal("result_too_large", f"The answer passed {MAX_RESPONSE_BYTES:,} bytes.")
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError:
        return None
