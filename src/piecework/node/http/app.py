"""The ASGI application: its routes, and what every answer has in common."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from piecework.chain.errors import ChainError
from piecework.node import readiness
from piecework.node.admission import job_routes as job_writes
from piecework.node.admission import routes as ops
from piecework.node.app import Node
from piecework.node.auth import routes as sessions
from piecework.node.automations import routes as automations
from piecework.node.batches import routes as batches
from piecework.node.batches.lines import count_lines
from piecework.node.blobs.api import routes as files
from piecework.node.blobs.api.uploads import Uploaders
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import (
    ApiError,
    api_error,
    bad_field,
    chain_unreachable,
    database_unavailable,
    invalid,
    not_found,
)
from piecework.node.http import openapi
from piecework.node.http.body_timeout import Pace
from piecework.node.http.responses import body_of, count_refusal, json_response
from piecework.node.http.traffic import Traffic
from piecework.node.key_escrow import routes as escrow
from piecework.node.market import catalog_routes, job_routes
from piecework.protocol.wire.base import ErrorBody

_DRAIN_SECS = 10


def feature_routes(node: Node) -> list[APIRouter]:
    database, index, clock, sync = node.database, node.index, node.clock, node.follower
    contracts, domains, settings, blobs = node.contracts, node.domains, node.settings, node.blobs
    callers, codec = node.callers, node.codec
    uploaders = Uploaders(
        database, index, contracts, callers, blobs.quotas, settings, node.decimals
    )
    return [
        sessions.routes(node.database, node.index, node.domains, node.callers, node.codec),
        catalog_routes.routes(
            database, index, sync, clock, contracts, domains, settings.model_hints, callers, codec
        ),
        job_writes.routes(
            node.writes.submit_one,
            node.order_validator.quote,
            node.book,
            index,
            clock,
            callers,
            codec,
        ),
        job_routes.routes(
            database, index, clock, node.rpc, node.long_polls, node.sessions, callers, codec
        ),
        ops.routes(
            node.writes,
            node.database,
            node.index,
            node.clock,
            node.sessions,
            node.callers,
            node.codec,
        ),
        files.routes(
            database,
            blobs,
            uploaders,
            count_lines,
            settings.max_file_bytes,
            node.sessions,
            callers,
            codec,
        ),
        batches.routes(
            database, index, clock, blobs, node.book, node.news, node.sessions, callers, codec
        ),
        escrow.routes(node.escrow_keys, database, index, clock, contracts, domains, callers, codec),
        automations.routes(
            database, index, sync, clock, blobs, uploaders.is_funded, settings, callers, codec
        ),
    ]


def create_app(node: Node, pages: Sequence[Route] = ()) -> ASGIApp:
    app = FastAPI(
        title="piecework node",
        version=version("piecework"),
        description="Relays signed operations, indexes the chain and stores sealed payloads.",
        redoc_url=None,
        redirect_slashes=False,
        responses={code: {"model": ErrorBody} for code in ("4XX", "5XX")},
    )
    app.state.node = node

    async def sync() -> None:
        # A write that another process has confirmed must show here. In an outage the route says so.
        if node.election.is_current:
            with suppress(DatabaseUnavailable):
                await node.news.sync()

    app.include_router(readiness.routes(node.probe, node.codec))
    for router in feature_routes(node):
        app.include_router(router, dependencies=[Depends(sync)] if node.news.shared else [])
    app.router.routes.extend(pages)
    app.openapi = partial(openapi.document, app)  # type: ignore[method-assign]

    expected = (ApiError, RequestValidationError, HTTPException, ChainError, ClientDisconnect)
    for error_type in (*expected, DatabaseUnavailable, Exception):
        app.add_exception_handler(error_type, _refuse)
    return Envelope(Pace(app), node.traffic)


async def _refuse(request: Request, error: Exception) -> Response:
    refused = _as_refusal(error)
    headers = {"x-vorq-retryable": str(refused.retryable).lower()}
    count_refusal(request.app.state.node, refused)
    if refused.retry_after is not None:
        headers["retry-after"] = str(refused.retry_after)
    if refused.status == 408:
        headers["connection"] = "close"
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
    return json_response(body_of(request.app.state.node, refused.body), refused.status, headers)


def _as_refusal(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            return bad_field(error.errors()[0], skip=1)
        case HTTPException(status_code=404):
            return not_found("There is no such route. See /docs.")
        case HTTPException():
            return api_error(error.status_code, "invalid_request_error", f"{error.detail}.")
        case ChainError():
            return chain_unreachable()
        case DatabaseUnavailable():
            return database_unavailable()
        case ClientDisconnect():
            return invalid("The request ended early.")
    return api_error(500, "internal_error", "The node has a bug. Its log has the details.")


class Envelope:
    """Adds the headers that every answer has, and reads the rest of a refused body."""

    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app = app
        self._traffic = traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        # A caller who waits to be told to continue has sent no body, and should not be asked to.
        unread = scope["method"] in ("POST", "PUT") and "expect" not in Headers(scope=scope)

        async def receive_noting_the_end() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # A caller who is still writing would see a reset in place of the refusal.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECS):
                        while unread and message["status"] != 408:
                            await receive_noting_the_end()
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = request_id = uuid.uuid4().hex
                self._traffic.note(scope, message["status"], time.monotonic() - began, request_id)
                headers["x-content-type-options"] = "nosniff"
                if message["status"] >= 400:
                    headers.setdefault("x-vorq-retryable", "false")
            await send(message)

        await self._app(scope, receive_noting_the_end, send_with_headers)
