"""The HTTP side of an OpenAI-compatible server: its URL, its key, and one exchange with it."""

import asyncio
import re
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import aiohttp
from yarl import URL

from piecework.nodeapi.http import body_of, session_for
from piecework.protocol.bounded_json import RESULT_LIMITS, BadJson, TooManyValues, parse_json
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
        self._session = session_for(self._base)

    async def close(self) -> None:
        await self._session.close()

    async def exchange(
        self, route: str, content: bytes | None = None, timeout: float | None = None
    ) -> Outcome:
        """A POST if there is `content`, and else a GET."""
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(
                    "GET" if content is None else "POST",
                    self._base.with_path(f"{self._base.path}/{route}", keep_query=True),
                    data=body_of(content),
                    headers=self._headers,
                    allow_redirects=False,
                    auto_decompress=True,
                ) as response,
            ):
                body = await _read_json(response)
        except (aiohttp.ClientError, OSError) as error:
            return Outcome(0, f"gave no answer ({type(error).__name__})")
        pause = retry_after(response.headers.get("retry-after", ""), time.time())
        return Outcome(response.status, f"answered {response.status}", body, pause)


def base_of(text: str) -> URL:
    """`/v1` is added unless the path names a version already, as `/v1beta/openai` does."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidInput("The back end's URL must look like http://127.0.0.1:8000/v1.")
    if url.user or url.password:
        raise InvalidInput("Put the back end's key in an environment variable, and not in its URL.")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/embeddings")
    return url.with_path(path if re.search(r"/v\d", path) else f"{path}/v1", keep_query=True)


def retry_after(header: str, now: float) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    try:
        date = parsedate_tz(header)
        return None if date is None else max(0.0, mktime_tz(date) - now)
    except (ValueError, OverflowError):
        return None


async def _read_json(response: aiohttp.ClientResponse) -> Any:
    """None if the body is not JSON."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            raise Refusal("result_too_large", f"The answer passed {MAX_RESPONSE_BYTES:,} bytes.")
    try:
        return parse_json(body, RESULT_LIMITS)
    except TooManyValues as error:
        raise Refusal("result_too_large", f"The answer {error.cause}.") from None
    except BadJson:
        return None
