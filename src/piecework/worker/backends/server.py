"""Any OpenAI-compatible server as a back end, for chat or for embeddings."""

import asyncio
import logging
import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Literal

import httpx
from pydantic_core import from_json

from piecework.protocol.errors import InvalidInput
from piecework.protocol.payloads import TOKEN_CEILINGS, JsonObject, compact_json
from piecework.worker.backends.base import Backend, Refusal, Reply, Request

log = logging.getLogger("piecework.worker")

Kind = Literal["chat", "embeddings"]

MAX_RESPONSE_BYTES = 64 * 2**20
RETRY_DELAYS = (0.5, 2.0, 8.0)
MAX_RETRY_AFTER = 60.0
CONNECT_TIMEOUT = 10.0

# These would multiply the work, change the answer's form or act on the provider's account.
_DROPPED = frozenset(
    {"n", "best_of", "stream", "stream_options", "service_tier", "user", "metadata", "store"}
    | {*TOKEN_CEILINGS, "model"}
    # Other servers' ways to name a model, a destination or a length.
    | {"models", "fallbacks", "api_base", "base_url", "api_key", "extra_body", "extra_headers"}
    | {"n_predict", "n_cmpl", "num_predict", "max_new_tokens"}
)
_TRANSIENT = frozenset({408, 429, 500, 502, 503, 504, 529})
_CLIENTS_FAULT = frozenset({400, 413, 422})
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too (long|large)", re.IGNORECASE)


class ServerBackend(Backend):
    def __init__(self, url: str, model: str, kind: Kind = "chat", api_key: str = "") -> None:
        if not re.fullmatch("[!-~]*", api_key):
            raise InvalidInput("The back end's API key has a space or an unusual character in it.")
        self._endpoint = endpoint_of(url, kind)
        self._model = model
        self._kind = kind
        self._api_key = api_key

    async def open(self) -> None:
        headers = {"content-type": "application/json"}
        if self._api_key:
            headers["authorization"] = f"Bearer {self._api_key}"
        self._http = httpx.AsyncClient(
            headers=headers,
            # The worker bounds the whole call, and its slots bound the connections.
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT),
            limits=httpx.Limits(max_connections=None),
            # A proxy from the environment must not see prompts that are meant for this machine.
            trust_env=self._endpoint.host not in ("localhost", "127.0.0.1", "::1"),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def run(self, request: Request) -> Reply:
        kept = {name: value for name, value in request.parameters.items() if name not in _DROPPED}
        kept["model"] = self._model
        if self._kind == "embeddings":
            if not kept.get("input"):
                raise Refusal("invalid_input", "An embedding job needs `input`.")
            return Reply(_with_list("data", await self._post(kept)))
        answer = _with_list("choices", await self._post(_chat_request(kept, request.units_out)))
        return Reply(answer, self._billed_count(answer))

    async def _post(self, body: JsonObject) -> Any:
        content = compact_json(body)
        delays = iter(RETRY_DELAYS)
        while True:
            asked_delay = None
            try:
                async with self._http.stream("POST", self._endpoint, content=content) as response:
                    answer = await _read_json(response)
            except httpx.HTTPError as error:
                trouble = f"gave no answer ({type(error).__name__})"
            else:
                if response.is_success:
                    return answer
                if response.status_code not in _TRANSIENT:
                    raise self._refusal(response.status_code, answer)
                trouble = f"answered {response.status_code}"
                asked_delay = retry_after(response.headers.get("retry-after", ""), time.time())

            delay = next(delays, None)
            if delay is None or (asked_delay or 0) > MAX_RETRY_AFTER:
                log.warning("The server of %s %s. Check that it is running.", self._model, trouble)
                raise Refusal("backend_unavailable", f"The provider's server {trouble}.")
            await asyncio.sleep(delay if asked_delay is None else asked_delay)

    def _refusal(self, status: int, answer: Any) -> Refusal:
        if status not in _CLIENTS_FAULT:
            # Its words stay here: they are about the provider's account, and may quote the key.
            log.warning(
                "The server of %s answered %d. Check its URL, its name for the model and "
                "PIECEWORK_BACKEND_KEY.",
                self._model,
                status,
            )
            return Refusal("backend_error", f"The provider's server answered {status}.")
        complaint = _complaint_in(answer)
        if self._api_key:
            complaint = complaint.replace(self._api_key, "…")
        code = "input_too_long" if status == 413 or _TOO_LONG.search(complaint) else "invalid_input"
        return Refusal(code, f"The provider's server answered {status}. {complaint}".strip())

    def _billed_count(self, answer: JsonObject) -> int:
        usage = answer.get("usage")
        count = usage.get("completion_tokens") if isinstance(usage, dict) else None
        if type(count) is int and count >= 0:
            return count
        log.warning("The server of %s reports no usage, so its output is not billed.", self._model)
        return 0


def endpoint_of(base_url: str, kind: Kind) -> httpx.URL:
    """`/v1` is added unless the path names a version already, as `/v1beta/openai` does."""
    try:
        url = httpx.URL(base_url.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidInput("The back end's URL must look like http://127.0.0.1:8000/v1.")
    if url.userinfo:
        raise InvalidInput("Put the back end's key in PIECEWORK_BACKEND_KEY, and not in its URL.")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/embeddings")
    if not re.search(r"/v\d", path):
        path += "/v1"
    return url.copy_with(path=path + ("/chat/completions" if kind == "chat" else "/embeddings"))


def retry_after(header: str, now: float) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    date = parsedate_tz(header)
    return None if date is None else max(0.0, mktime_tz(date) - now)


def _chat_request(parameters: JsonObject, units_out: int) -> JsonObject:
    if units_out == 0:  # some servers read a limit of 0 as no limit
        raise Refusal("units_too_low", "A chat order needs units_out of at least 1.")
    body = parameters | {"max_tokens": units_out}
    given = body.pop("input", None)
    messages = body.get("messages") or given
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not (isinstance(messages, list) and messages):
        raise Refusal("invalid_input", "A chat job needs `messages`, or `input` with a string.")
    if instructions := body.pop("instructions", None):
        messages = [{"role": "system", "content": instructions}, *messages]
    return body | {"messages": messages}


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


def _with_list(name: str, answer: Any) -> JsonObject:
    """Some servers report an error with status 200, and nobody should pay for that."""
    if isinstance(answer, dict) and isinstance(answer.get(name), list) and answer[name]:
        return answer
    raise Refusal("backend_error", f"The provider's server answered without `{name}`.")


def _complaint_in(answer: Any) -> str:
    """Servers say it in `error.message`, `error`, `message` or `detail`."""
    for name in ("error", "message", "detail"):
        if isinstance(answer, dict) and name in answer:
            answer = answer[name]
    return "" if answer is None else str(answer)
