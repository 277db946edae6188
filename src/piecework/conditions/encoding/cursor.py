"""A bounds-checked cursor over the bytes of an untrusted definition."""

from piecework.conditions.errors import BadDefinition

# Parts may be shared or overlap, so a small definition could otherwise unfold into a huge one.
_MAX_REREADS = 4


class Cursor:
    def __init__(self, data: bytes, at: int = 0, bytes_left: list[int] | None = None):
        self._data, self.at = data, at
        self._bytes_left = bytes_left or [_MAX_REREADS * len(data)]

    def take(self, size: int) -> bytes:
        self.at += size
        self._bytes_left[0] -= size
        if self.at > len(self._data):
            raise BadDefinition("The definition ends in the middle of a part.")
        if self._bytes_left[0] < 0:
            raise BadDefinition("The definition uses the same bytes too many times.")
        return self._data[self.at - size : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def count(self, most: int, what: str) -> range:
        count = self.number(1)
        if count > most:
            raise BadDefinition(f"The definition has more than {most} {what}.")
        return range(count)

    def follow(self) -> "Cursor | None":
        pointer = self.number(2)
        return Cursor(self._data, pointer, self._bytes_left) if pointer else None

    def require(self, what: str) -> "Cursor":
        if (target := self.follow()) is None:
            raise BadDefinition(f"The definition lacks {what}.")
        return target
