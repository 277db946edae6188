"""Reads a request's JSON body, which is bounded in size and in values before it is parsed."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from fastapi import Request

from piecework.node.errors import api_error, invalid, too_large
from piecework.protocol.bounded_json import (
    REQUEST_LIMITS,
    BadJson,
    TooManyValues,
    ValueCounter,
    parse_json,
)
from piecework.runtime.http.server import bounded_stream

KIB, MIB = 2**10, 2**20
# A body of many tiny values takes far more memory parsed than it took to send.
_BYTES_PER_VALUE = 64
# Bodies are charged in steps of this size. The first is free, so a small one is never rejected.
_STEP_BYTES = 32 * KIB

HoldBytes = Callable[[int], AbstractAsyncContextManager[None]]


async def read_json(request: Request, limit: int, hold: HoldBytes) -> dict[str, Any]:
    """Return the body's JSON object. Its memory is held from its arrival until the response."""
    content, counter, charged = bytearray(), ValueCounter(REQUEST_LIMITS), _STEP_BYTES
    try:
        async for chunk in bounded_stream(request, limit, too_large("body", limit)):
            counter.feed(chunk)
            weight = len(content) + len(chunk) + _BYTES_PER_VALUE * counter.values
            if weight > charged:
                more = max(weight - charged, _STEP_BYTES)
                await request.state.held.enter_async_context(hold(more))
                charged += more
            content += chunk
        body = parse_json(content)
    except TooManyValues as error:
        message = f"The body {error.cause}."
        raise api_error(413, "invalid_request_error", message, "body_too_large") from None
    except BadJson as error:
        raise invalid(f"The body {error.cause}.") from None
    if not isinstance(body, dict):
        raise invalid("The body must be a JSON object.")
    return body
