"""Finds out whether an unknown server cuts an input, before the client is served.

The input is sent as it is and with a few more words. A server that gives both the same count of
prompt tokens, or the same vector, has not read those words.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from piecework.protocol.model_cards import Kind
from piecework.protocol.openai.results import MALFORMED, usage_of
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.worker.backends.base import Refusal
from piecework.worker.backends.server_errors import ran_out_while_reasoning
from piecework.worker.backends.trial import is_result
from piecework.worker.backends.upstream import Outcome

Post = Callable[[JsonObject], Awaitable[Outcome]]

# The bytes that the shortest contexts hold: 512 tokens for chat, and 128 for embeddings.
SHORT_INPUT = {"chat": 2_048, "embeddings": 512}
# No context is this short, so a lower count is a placeholder.
LEAST_COUNT = 64
MORE_WORDS = " And a few more words."


class TruncationCheck:
    """Tests each input that is the longest yet. Once one has been cut, it tests every long one."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._passed = SHORT_INPUT[kind]
        self._has_cut = False

    async def require_whole(self, request: JsonObject, post: Post) -> None:
        """Raise `Refusal` if the server would cut the input. Give a chat a low token ceiling."""
        try:
            size, plain, longer = (_chats if self._kind == "chat" else _embeddings)(request)
        except MALFORMED:
            return  # The server will say what is wrong with it.
        if size <= self._passed:
            return
        outcome = await post(longer)
        if (reading := self._reading(outcome)) is not None:
            outcome = await post(plain)
            if self._reading(outcome) == reading:
                self._passed, self._has_cut = SHORT_INPUT[self._kind], True
                raise Refusal(
                    "input_too_long", "The provider's server would read only a part of the input."
                )
        if not self._has_cut and (outcome.is_success or ran_out_while_reasoning(outcome)):
            self._passed = max(self._passed, size)

    def _reading(self, outcome: Outcome) -> object:
        """Return what would differ if the server read more, or None if it shows nothing."""
        if not is_result(outcome, self._kind):
            return None
        if self._kind == "embeddings":
            row = outcome.body["data"][0]
            return row.get("embedding") if isinstance(row, dict) else None
        usage = usage_of(outcome.body, "prompt_tokens")
        return usage["prompt_tokens"] if usage and usage["prompt_tokens"] >= LEAST_COUNT else None


def _embeddings(request: JsonObject) -> tuple[int, JsonObject, JsonObject]:
    """Return the size of the longest text, and requests for it alone and for a longer one."""
    given = request["input"]
    text = max([given] if isinstance(given, str) else given, key=_size_of)
    return _size_of(text), request | {"input": text}, request | {"input": text + MORE_WORDS}


def _chats(request: JsonObject) -> tuple[int, JsonObject, JsonObject]:
    """Return a chat's size, the chat, and one with a longer first turn, which is dropped first."""
    messages = list(request["messages"])
    size = sum(_size_of(message.get("content")) for message in messages)
    size += len(compact_json(request.get("tools") or []))
    first = [message["role"] for message in messages].index("user")
    content = messages[first]["content"]
    more = MORE_WORDS if isinstance(content, str) else [{"type": "text", "text": MORE_WORDS}]
    messages[first] = messages[first] | {"content": content + more}
    return size, request, request | {"messages": messages}


def _size_of(content: Any) -> int:
    """Return the bytes of a text, or of the texts among a message's parts."""
    if isinstance(content, list):
        return sum(_size_of(part.get("text")) for part in content)
    return len(content.encode()) if isinstance(content, str) else 0
