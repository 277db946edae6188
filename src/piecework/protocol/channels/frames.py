"""Frames: the messages of a session as bytes, and the parser that takes them apart.

kind (1 byte) ‖ call id (4) ‖ head length (2) ‖ body length (4) ‖ head (JSON) ‖ body
"""

import struct
from typing import NamedTuple

from pydantic import ValidationError

from piecework.protocol.channels.messages import KINDS, Message
from piecework.protocol.errors import InvalidInput, PieceworkError

MAX_BODY_BYTES = 64 * 2**20

_PREFIX = struct.Struct(">BIHI")
_KIND_OF = {message: kind for kind, message in KINDS.items()}


class ProtocolError(PieceworkError):
    """The other end, or a relay between the two, has broken the protocol. The session is over."""


class Frame(NamedTuple):
    call_id: int
    message: Message
    body: bytes


def encode_frame(call_id: int, message: Message, body: bytes = b"") -> bytes:
    """Return a frame's bytes. A body that would end the other calls of its session is rejected."""
    if len(body) > MAX_BODY_BYTES:
        raise InvalidInput(f"A body has {len(body):,} bytes, and the limit is {MAX_BODY_BYTES:,}.")
    head = message.__pydantic_serializer__.to_json(message)
    return _PREFIX.pack(_KIND_OF[type(message)], call_id, len(head), len(body)) + head + body


class FrameParser:
    """Parses frames from pieces of any size. A frame over the limit is rejected at its prefix."""

    def __init__(self, max_body_bytes: int = MAX_BODY_BYTES) -> None:
        self.max_body_bytes = max_body_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """Return the next frame, or None if it has not all arrived."""
        buffer = self._buffer
        if len(buffer) < _PREFIX.size:
            return None
        kind, call_id, head_size, body_size = _PREFIX.unpack_from(buffer)
        if kind not in KINDS:
            raise ProtocolError(f"A frame has the unknown kind {kind}.")
        if body_size > self.max_body_bytes:
            raise ProtocolError(
                f"A frame has {body_size:,} bytes, and the limit is {self.max_body_bytes:,}."
            )
        body_at = _PREFIX.size + head_size
        if len(buffer) < body_at + body_size:
            return None
        try:
            message = KINDS[kind].model_validate_json(buffer[_PREFIX.size : body_at])
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "head"
            raise ProtocolError(f"A {KINDS[kind].__name__} frame has a bad {place}.") from None
        body = bytes(memoryview(buffer)[body_at : body_at + body_size])
        del buffer[: body_at + body_size]
        return Frame(call_id, message, body)
