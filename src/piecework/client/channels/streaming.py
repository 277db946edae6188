"""A chat completion that arrives piece by piece."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Self

from piecework.client.channels.calls import ChunkStream
from piecework.client.errors import CallError
from piecework.client.receipts import SignedReceipt
from piecework.protocol.bounded_json import RESULT_LIMITS, BadJson, parse_json
from piecework.protocol.payloads import JsonObject


@dataclass(frozen=True)
class ChatChunk:
    text: str
    """What this chunk adds to the answer. Empty if it has only reasoning, a tool call or usage."""
    body: JsonObject = field(repr=False)
    """The whole chunk, in OpenAI's form."""
    data: bytes = field(repr=False)
    """Its bytes. The receipt's hash is of these, each followed by a newline."""


class AsyncChatStream:
    """Gives `ChatChunk`s. Leaving it early stops the model, and costs the chunks that were sent."""

    def __init__(self, start: Callable[[], Awaitable[ChunkStream]]) -> None:
        self._start = start
        self._stream: ChunkStream | None = None

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def __aiter__(self) -> AsyncIterator[ChatChunk]:
        try:
            while chunks := await self.read():
                for chunk in chunks:
                    yield chunk
        finally:
            self.cancel()

    async def read(self) -> list[ChatChunk]:
        """Return the chunks that have come, after waiting for one. Empty at the end."""
        stream = await self._started()
        return [_chunk_of(data, stream.provider_id) for data in await stream.read()]

    def cancel(self) -> None:
        if self._stream is not None:
            self._stream.cancel()

    async def aclose(self) -> None:
        """Stop the model if it is still running, and wait briefly for the receipt."""
        if self._stream is not None:
            await self._stream.aclose()

    @property
    def cost(self) -> int | None:
        """The charge and the fees in atomic units, once the stream has ended."""
        return self._stream.result.cost if self._stream and self._stream.result else None

    @property
    def receipt(self) -> SignedReceipt | None:
        """The provider's signed receipt, once the stream has ended."""
        return self._stream.result.receipt if self._stream and self._stream.result else None

    async def _started(self) -> ChunkStream:
        self._stream = self._stream or await self._start()
        return self._stream


def _chunk_of(data: bytes, provider_id: int) -> ChatChunk:
    try:
        body = parse_json(data, RESULT_LIMITS)
        choices = body.get("choices") or [{}]
        text = (choices[0].get("delta") or {}).get("content")
    except (BadJson, AttributeError, LookupError, TypeError):
        message = f"Provider {provider_id} sent something that is not a chat completion's chunk."
        raise CallError(provider_id, message) from None
    return ChatChunk(text if isinstance(text, str) else "", body, data)
