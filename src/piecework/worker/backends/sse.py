"""A parser of server-sent events, for bytes that arrive in arbitrary pieces."""

import codecs

from piecework.worker.backends.base import Refusal

MAX_EVENT_BYTES = 2**20


class EventParser:
    """Returns the data of each event. Comments, ids and event names are dropped."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        """Return the events that `piece` completes, each on one line."""
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        events = []
        for line in piece.splitlines(keepends=True):
            if self._data_bytes + len(self._line) + len(line) > MAX_EVENT_BYTES:
                raise Refusal("result_too_large", f"A chunk passed {MAX_EVENT_BYTES:,} bytes.")
            if not line.endswith((b"\n", b"\r")):
                self._line += line
                break
            if self._line:
                line = bytes(self._line) + line
                self._line.clear()
            if field := line.rstrip(b"\r\n"):
                self._add(field)
            elif self._data:
                events.append(b" ".join(self._data))
                self._data, self._data_bytes = [], 0
        return events

    def finish(self) -> list[bytes]:
        """Return the last event, if the server closed the stream without a blank line after it."""
        return self.feed(b"\r\r")

    def _add(self, field: bytes) -> None:
        name, _, value = field.removeprefix(codecs.BOM_UTF8).partition(b":")
        if name == b"error":  # how llama.cpp reported a failure until 2025
            value = b'{"error":%b}' % value
        elif name != b"data":
            return
        if value := value.strip():
            self._data.append(value)
            self._data_bytes += len(field)
