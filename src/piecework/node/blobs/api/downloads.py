"""Streams a blob's file, or the ranges of it that a request asks for."""

import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from email.utils import formatdate

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from piecework.node.blobs.service import Blobs
from piecework.node.blobs.store.base import StoredFile
from piecework.node.errors import ApiError

BYTES = "application/octet-stream"
_MAX_RANGES = 100
_RANGE = re.compile(r"([0-9]{0,20}) *- *([0-9]{0,20})")

Span = tuple[int, int]


async def download(blobs: Blobs, cid: str, stored: StoredFile, asked: Headers) -> Response:
    size, modified, tag = stored.size, formatdate(stored.modified, usegmt=True), f'"{cid}"'
    headers = {"accept-ranges": "bytes", "last-modified": modified, "etag": tag}
    wanted = asked.get("range")
    is_current = asked.get("if-range") in (None, modified, tag)
    if wanted is None or not is_current or wanted.count(",") >= _MAX_RANGES:
        return await _respond(blobs, stored, [(0, size)], 200, headers)

    spans = _spans_in(wanted, size)
    if any(start >= size for start, _ in spans):
        return PlainTextResponse(status_code=416, headers={"content-range": f"bytes */{size}"})
    if not spans or any(start >= end for start, end in spans):
        return PlainTextResponse("Send a range such as bytes=0-499.", status_code=400)
    spans = _merged(spans)
    if len(spans) == 1:
        headers["content-range"] = _content_range(spans[0], size)
        return await _respond(blobs, stored, [*spans], 206, headers)

    boundary = secrets.token_hex(13)
    parts: list[bytes | Span] = []
    for span in spans:
        head = f"Content-Type: {BYTES}\r\nContent-Range: {_content_range(span, size)}"
        parts += [f"--{boundary}\r\n{head}\r\n\r\n".encode(), span, b"\r\n"]
    headers["content-type"] = f"multipart/byteranges; boundary={boundary}"
    return await _respond(blobs, stored, [*parts, f"--{boundary}--".encode()], 206, headers)


def _spans_in(header: str, size: int) -> list[Span]:
    unit, _, ranges = header.partition("=")
    spans = []
    for text in ranges.split(",") if unit.strip().lower() == "bytes" else ():
        if (found := _RANGE.fullmatch(text.strip())) and any(found.groups()):
            first, last = found.groups()
            if first:
                spans.append((int(first), min(int(last) + 1, size) if last else size))
            else:
                spans.append((max(size - int(last), 0), size))
    return spans


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def _content_range(span: Span, size: int) -> str:
    return f"bytes {span[0]}-{span[1] - 1}/{size}"


async def _respond(
    blobs: Blobs,
    stored: StoredFile,
    parts: list[bytes | Span],
    status: int,
    headers: dict[str, str],
) -> Response:
    async def body() -> AsyncGenerator[bytes]:
        text = b""
        for part in parts:
            if isinstance(part, bytes):
                text += part
                continue
            async with aclosing(blobs.read(stored, *part)) as chunks:
                async for chunk in chunks:
                    yield text + chunk
                    text = b""
        yield text

    length = sum(len(part) if isinstance(part, bytes) else part[1] - part[0] for part in parts)
    rest = body()
    # Before the status is sent, so that a store that fails now is still a 503.
    first = await anext(rest)
    return _Stream(first, rest, status, headers | {"content-length": str(length)})


class _Stream(StreamingResponse):
    def __init__(
        self, first: bytes, rest: AsyncGenerator[bytes], status: int, headers: dict[str, str]
    ) -> None:
        async def chunks() -> AsyncGenerator[bytes]:
            yield first
            async for chunk in rest:
                yield chunk

        super().__init__(chunks(), status, headers, BYTES)
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # After a failure half way the server hangs up, short of the length that it promised.
        with suppress(ApiError):
            async with aclosing(self._rest):
                await super().__call__(scope, receive, send)
