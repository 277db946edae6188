"""An OpenAI-compatible model that answers at once. Run it with the port to listen on.

A stream has `max_tokens` chunks. If its prompt is "together N", it stops after the first until N
streams are open, and its chunks are large, so that a process that kept them would show it.
"""

import asyncio
import json
import sys

import uvloop
from httptools import HttpRequestParser

TOKENS, TOKEN = 40, "word "
LARGE_CHUNK_BYTES = 4000

_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked"


def _completion(kind: str, choices: list[dict], tokens: int | None = None) -> bytes:
    body = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": "chat", "choices": choices}
    if tokens is not None:
        body["usage"] = {
            "prompt_tokens": 9,
            "completion_tokens": tokens,
            "total_tokens": tokens + 9,
        }
    return json.dumps(body).encode()


def _response(body: bytes) -> bytes:
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d"
    return head % len(body) + b"\r\n\r\n" + body


def _event(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _delta(delta: dict, finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return _event(_completion("chat.completion.chunk", [choice]))


_MESSAGE = {"role": "assistant", "content": TOKEN * TOKENS}
_CHOICE = {"index": 0, "message": _MESSAGE, "finish_reason": "stop"}
_ANSWER = _response(_completion("chat.completion", [_CHOICE], TOKENS))
_MODELS = _response(b'{"object":"list","data":[{"id":"chat","object":"model"}]}')
_FIRST = _STREAM_HEAD + b"\r\n\r\n" + _delta({"role": "assistant", "content": TOKEN})
_SMALL = _delta({"content": TOKEN})
_LARGE = _delta({"content": TOKEN * (LARGE_CHUNK_BYTES // len(TOKEN))})
# A model that wrote its whole answer in one piece would time a burst, not a first token.
_TOKEN_SECS = 0.02


class _Connection(asyncio.Protocol):
    def __init__(self, barriers: dict[int, asyncio.Barrier]) -> None:
        self._barriers, self._body = barriers, b""
        self._parser = HttpRequestParser(self)
        self._writable = asyncio.Event()
        self._writable.set()
        self._stream: asyncio.Task | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._write = transport.write

    def connection_lost(self, exc: Exception | None) -> None:
        if self._stream is not None:
            self._stream.cancel()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if not body:
            self._write(_MODELS)
        elif (request := json.loads(body)).get("stream"):
            self._write(_FIRST)
            self._stream = asyncio.create_task(self._send_the_rest(request))
        else:
            self._write(_ANSWER)

    async def _send_the_rest(self, request: dict) -> None:
        command, _, count = request["messages"][0]["content"].partition(" ")
        if together := command == "together":
            await self._barriers.setdefault(int(count), asyncio.Barrier(int(count))).wait()
        else:
            await asyncio.sleep(_TOKEN_SECS)
        for _ in range(request["max_tokens"] - 1):
            self._write(_LARGE if together else _SMALL)
            await asyncio.sleep(0)
            await self._writable.wait()
        usage = _event(_completion("chat.completion.chunk", [], request["max_tokens"]))
        self._write(_delta({}, "stop") + usage + _event(b"[DONE]") + b"0\r\n\r\n")


async def _serve(port: int) -> None:
    barriers: dict[int, asyncio.Barrier] = {}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: _Connection(barriers), "127.0.0.1", port, backlog=4096
    )
    print("Serving", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
