"""What the node asks of the place where its files are, and how it names them there."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import is_cid

MARKER = "store.json"
_KEY = re.compile(r"../([a-z2-7]+)(?:\.([1-9][0-9]{0,8}))?")


class BlobsUnavailable(PieceworkError):
    """The store cannot be used just now. The message is for its operator, and holds no secret."""


@dataclass(frozen=True)
class Stored:
    key: str
    size: int
    modified: float


class Store(Protocol):
    """Every fault is a `BlobsUnavailable`."""

    name: str

    async def write(self, key: str, file: IO[bytes]) -> None:
        """Whole and durable on return. No reader sees a part."""

    async def create(self, key: str, content: bytes) -> None:
        """Does nothing if the key is taken. In a bucket, the later of two calls at once may win."""

    async def find(self, key: str) -> Stored | None: ...

    def read(self, key: str, start: int, end: int) -> AsyncGenerator[bytes]: ...

    def open(self, stored: Stored) -> IO[bytes]:
        """A file that can seek. It blocks, so use it in a thread."""

    async def delete(self, keys: Sequence[str]) -> None:
        """A key that is not there is no fault."""

    def listing(self) -> AsyncIterator[list[Stored]]: ...

    async def tidy(self) -> None:
        """Remove what the writes of a process that died have left."""


def key_of(cid: str, generation: int) -> str:
    # Every CID starts with the same seven letters and a skewed eighth.
    return f"{cid[8:10]}/{cid}" + (f".{generation}" if generation else "")


def blob_at(key: str) -> tuple[bytes, int] | None:
    """The reverse of `key_of`. None for any other file, such as another node's further down."""
    if (found := _KEY.fullmatch(key)) and is_cid(found[1]):
        cid, generation = found[1], int(found[2] or 0)
        if key == key_of(cid, generation):
            return cid.encode(), generation
    return None
