"""Ends a request whose body stalls or trickles, and releases what a request held."""

import asyncio
import time
from contextlib import AsyncExitStack

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from piecework.node.errors import api_error

SILENCE_SECS = 30.0
# A client's dozens of requests share its uplink.
SLOWEST_BYTES_A_SECOND = 1_000


def slack_after(slack: float, waited: float, received: int) -> float:
    """Return how long the next chunk may take. A quick start buys no time for a trickle."""
    return min(SILENCE_SECS, slack - waited + received / SLOWEST_BYTES_A_SECOND)


class BodyTimeout:
    """Middleware. It also sets `request.state.held`, an exit stack that closes on responding."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        slack, in_body = SILENCE_SECS, True

        async def receive_in_time() -> Message:
            nonlocal slack, in_body
            if not in_body:
                return await receive()
            asked_at = time.monotonic()
            try:
                async with asyncio.timeout(slack):
                    message = await receive()
            except TimeoutError:
                text = (
                    f"The body fell {SILENCE_SECS:g} s behind this node's limit of "
                    f"{SLOWEST_BYTES_A_SECOND:,} bytes a second. Send it again."
                )
                raise api_error(408, "busy", text, "body_too_slow") from None
            slack = slack_after(slack, time.monotonic() - asked_at, len(message.get("body", b"")))
            in_body = message.get("more_body", False)
            return message

        has_body = scope["method"] in ("POST", "PUT")
        async with AsyncExitStack() as held:
            scope.setdefault("state", {})["held"] = held
            await self._app(scope, receive_in_time if has_body else receive, send)
