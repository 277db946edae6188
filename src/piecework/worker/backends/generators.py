"""A function's generator as a source of chunks, or of one whole reply."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from piecework.protocol.errors import InvalidInput
from piecework.protocol.openai.deltas import has_content, message_of
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.worker.backends.base import Reply, Request, StreamChunk

Piece = str | JsonObject
"""What a generator yields: text, or a chat completion chunk's `delta`. Each bills one unit."""


class Generation:
    """Reads a generator's pieces, up to the output units that are paid for, and closes it."""

    def __init__(self, pieces: AsyncGenerator[Piece], request: Request) -> None:
        self._pieces = pieces
        self._request = request
        self._units = 0
        self._finish_reason = "stop"

    async def reply(self) -> Reply:
        async with aclosing(self._deltas()) as deltas:
            message = message_of([delta async for delta in deltas])
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        body = {"object": "chat.completion", "choices": [choice], "usage": self._usage()}
        return Reply(body, self._units)

    async def chunks(self) -> AsyncGenerator[StreamChunk]:
        head = {
            "id": f"chatcmpl-{self._request.job_id.removeprefix('0x')}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
        }
        role = {"role": "assistant"}
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                choice = {"index": 0, "delta": role | delta, "finish_reason": None}
                yield StreamChunk(compact_json(head | {"choices": [choice]}), True)
                role = {}
        choice = {"index": 0, "delta": role, "finish_reason": self._finish_reason}
        last = head | {"choices": [choice], "usage": self._usage()}
        yield StreamChunk(compact_json(last), False, self._units)

    async def _deltas(self) -> AsyncGenerator[JsonObject]:
        async with aclosing(self._pieces):
            async for piece in self._pieces:
                delta = {"content": piece} if isinstance(piece, str) else piece
                if not isinstance(delta, dict):
                    raise InvalidInput("A generator yields text, or a chunk's delta as a dict.")
                if not has_content({"choices": [{"delta": delta}]}):
                    continue
                if self._units == self._request.units_out:
                    self._finish_reason = "length"
                    return
                self._units += 1
                if delta.get("tool_calls"):
                    self._finish_reason = "tool_calls"
                yield delta

    def _usage(self) -> JsonObject:
        return {"prompt_tokens": 0, "completion_tokens": self._units, "total_tokens": self._units}
