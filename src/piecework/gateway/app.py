"""The gateway's HTTP routes."""

import logging
import sqlite3

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from piecework.client.asynchronous import AsyncClient
from piecework.gateway.access import admit
from piecework.gateway.calls import Calls
from piecework.gateway.errors import GatewayError, to_gateway_error
from piecework.gateway.retries import attempt_of
from piecework.protocol.bounded_json import TASK_LIMITS, BadJson, TooManyValues, parse_json
from piecework.protocol.errors import PieceworkError
from piecework.protocol.openai import (
    ENDPOINTS,
    BadRequest,
    build_response,
    parse_request,
    replay_as_stream,
)
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.runtime.http.server import bounded_body, while_connected

log = logging.getLogger("piecework.gateway")

MODELS = "/v1/models"
# With its envelope, still within what a worker takes.
MAX_BODY_BYTES = 30 * 2**20


class App:
    """The ASGI application. `secret` keys the hashes by which requests are recognised."""

    def __init__(self, client: AsyncClient, calls: Calls, token: str, secret: bytes) -> None:
        self._client = client
        self._calls = calls
        self._token = token
        self._secret = secret

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            admit(request.headers, self._token)
            response = await self._route(request)
        except ClientDisconnect:
            return
        except Exception as error:
            failure = _explained(error)
            response = _json(failure.body, failure.status, failure.headers)
            if job_id := getattr(error, "job_id", None):
                response.headers["x-request-id"] = job_id
        await response(scope, receive, send)

    async def _route(self, request: Request) -> Response:
        path: str = request.scope["path"]
        if request.method == "POST" and path in ENDPOINTS:
            return await self._create(request, path)
        if request.method == "GET" and path == MODELS:
            return _json({"object": "list", "data": list((await self._models()).values())})
        if request.method == "GET" and path.startswith(f"{MODELS}/"):
            if model := (await self._models()).get(path.removeprefix(f"{MODELS}/")):
                return _json(model)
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

    async def _create(self, request: Request, endpoint: str) -> Response:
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
        call = parse_request(endpoint, body)
        attempt = attempt_of(self._secret, endpoint, content, request.headers)

        # Even a stream sends nothing before its result, so that an error still has its status.
        result = await while_connected(request, self._calls.result(call, attempt))
        if result.miscount:
            log.warning("%s", result.miscount)
        billing = {
            "job_id": result.job_id,
            "provider": result.job.provider_id,
            "cost": result.cost,
            "billed_tokens": result.job.completion_tok,
            "miscount": result.miscount,
        }
        fields, headers = {"piecework": billing}, {"x-request-id": result.job_id}
        finished = (call, result.body, result.job_id, result.job.posted_at)
        if call.stream:
            return Response(replay_as_stream(*finished, fields), 200, headers, "text/event-stream")
        return _json(build_response(*finished) | fields, 200, headers)


def _json(body: JsonObject, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(compact_json(body), status, headers, "application/json")


def _explained(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, PieceworkError):
        return to_gateway_error(error)
    if isinstance(error, sqlite3.OperationalError):
        message = f"The gateway cannot keep its records ({error}). Check its folder's disk."
        return GatewayError(500, "records_unavailable", message)
    log.error("A request failed on a bug.", exc_info=error)
    return GatewayError(500, "internal_error", "The gateway has a bug. Its log has the details.")
