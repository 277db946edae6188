"""The ASGI middleware that every response passes through."""

import asyncio
import time
import uuid
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from piecework.node.http.traffic import Traffic

_DRAIN_SECS = 10


class CommonHeaders:
    """Adds the headers that every response has, counts it, and drains an unread request body."""

    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app = app
        self._traffic = traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        # A client that waits for 100 Continue has sent no body, and should not be asked to.
        unread = scope["method"] in ("POST", "PUT") and "expect" not in Headers(scope=scope)

        async def tracked_receive() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # A client that is still writing would see a reset in place of the error.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECS):
                        while unread and message["status"] != 408:
                            await tracked_receive()
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = request_id = uuid.uuid4().hex
                self._traffic.record(scope, message["status"], time.monotonic() - began, request_id)
                headers["x-content-type-options"] = "nosniff"
                if message["status"] >= 400:
                    headers.setdefault("x-vorq-retryable", "false")
            await send(message)

        await self._app(scope, tracked_receive, send_with_headers)


class RespondOnCancel:
    """Sends `response` to a request that outlasts the shutdown, in place of a bare 500."""

    def __init__(self, app: ASGIApp, response: ASGIApp) -> None:
        self._app = app
        self._response = response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_responded = False

        async def tracked_send(message: Message) -> None:
            nonlocal has_responded
            has_responded = True
            await send(message)

        try:
            await self._app(scope, receive, tracked_send)
        except asyncio.CancelledError:
            if has_responded:
                raise
            await self._response(scope, receive, send)
