"""The gateway's HTTP routes."""

import asyncio
import logging
import sqlite3

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from piecework.client.asynchronous import AsyncClient
from piecework.gateway.access import admit
from piecework.gateway.dispatch import RequestDispatcher
from piecework.gateway.errors import GatewayError, Stopping, to_gateway_error
from piecework.gateway.interrupts import Interrupts
from piecework.gateway.replies import HttpReply
from piecework.gateway.retries import attempt_of
from piecework.protocol.bounded_json import TASK_LIMITS, BadJson, TooManyValues, parse_json
from piecework.protocol.errors import PieceworkError
from piecework.protocol.openai import ENDPOINTS, BadRequest, parse_request
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.runtime.http.server import bounded_body

log = logging.getLogger("piecework.gateway")

MODELS = "/v1/models"
# With its envelope, still within what a worker takes.
MAX_BODY_BYTES = 30 * 2**20
# Less than the server itself waits, so that each caller is told why its call ended.
DRAIN_SECS = 3


class App:
    """The ASGI application. `secret` keys the hashes by which requests are recognised."""

    def __init__(
        self, client: AsyncClient, dispatcher: RequestDispatcher, token: str, secret: bytes
    ) -> None:
        self._client = client
        self._dispatcher = dispatcher
        self._token = token
        self._secret = secret
        self._interrupts = Interrupts()
        self._stopping = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), HttpReply(send)
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in reversed(scope["headers"])}
        try:
            admit(headers, self._token)
            if request.method == "POST" and scope["path"] in ENDPOINTS:
                await self._create(request, headers, reply)
            else:
                await reply.send(compact_json(await self._look_up(request)))
        except ClientDisconnect:
            return
        except Exception as error:
            reply.call_id = reply.call_id or getattr(error, "job_id", None)
            await reply.fail(_explained(error))

    def stop(self) -> None:
        """Take no more calls, and fail those that have not ended after a short while."""
        self._stopping = True
        asyncio.get_running_loop().call_later(DRAIN_SECS, self._interrupts.interrupt_all)

    async def _look_up(self, request: Request) -> JsonObject:
        path: str = request.scope["path"]
        if request.method == "GET" and path == MODELS:
            return {"object": "list", "data": list((await self._models()).values())}
        if request.method == "GET" and path.startswith(f"{MODELS}/"):
            if model := (await self._models()).get(path.removeprefix(f"{MODELS}/")):
                return model
            raise GatewayError(
                404, "model_not_found", f"There is no such model. See {MODELS}.", "model"
            )
        served = f"GET {MODELS}, and POST to {', '.join(ENDPOINTS)}"
        message = f"The gateway serves {served}. Its base URL ends in /v1."
        raise GatewayError(405 if path in (*ENDPOINTS, MODELS) else 404, "unknown_url", message)

    async def _models(self) -> dict[str, JsonObject]:
        return {
            model.id: {"id": model.id, "object": "model", "created": 0, "owned_by": model.owned_by}
            for model in await self._client.models()
            if model.vorq.enabled
        }

    async def _create(self, request: Request, headers: dict[str, str], reply: HttpReply) -> None:
        too_large = GatewayError(
            413, "request_too_large", f"The limit is {MAX_BODY_BYTES:,} bytes."
        )
        content = await bounded_body(request, MAX_BODY_BYTES, too_large)
        try:
            body = parse_json(content, TASK_LIMITS)
        except TooManyValues as error:
            raise GatewayError(413, "request_too_large", f"The body {error.cause}.") from None
        except BadJson as error:
            raise BadRequest(None, f"The body {error.cause}.", "invalid_json") from None
        call = parse_request(request.scope["path"], body)
        attempt = attempt_of(self._secret, call.endpoint, content, headers)
        del body, content  # a stream may stay open for long
        if self._stopping:
            raise Stopping
        async with self._interrupts.scope(request.receive):
            await self._dispatcher.answer(call, attempt, reply)


def _explained(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, PieceworkError):
        return to_gateway_error(error)
    if isinstance(error, sqlite3.OperationalError | OSError):
        message = f"The gateway cannot keep its records ({error}). Check its folder's disk."
        return GatewayError(500, "records_unavailable", message)
    log.error("A request failed on a bug.", exc_info=error)
    return GatewayError(500, "internal_error", "The gateway has a bug. Its log has the details.")
