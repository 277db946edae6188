"""The interface of a blob store, and the keys of the files in it."""

import io
import re
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import IO, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import is_cid

M = TypeVar("M", bound=BaseModel)

MARKER, COLLECTOR, INCOMING = "store.json", "collector.json", "incoming"
_LONGEST_JSON = 4096
_KEY = re.compile(r"../([a-z2-7]+)(?:\.([1-9][0-9]{0,8}))?")


class BlobsUnavailable(PieceworkError):
    """The store cannot be used just now. The message is for its operator, and holds no secret."""


@dataclass(frozen=True)
class StoredFile:
    key: str
    size: int
    modified: float


class BlobStore(Protocol):
    """A folder or a bucket. Every failure is raised as `BlobsUnavailable`."""

    name: str

    async def write(self, key: str, file: IO[bytes]) -> None:
        """Write the file atomically and durably."""

    async def create(self, key: str, content: bytes) -> None:
        """Write unless the key is taken. In a bucket, the later of two calls at once may win."""

    async def find(self, key: str) -> StoredFile | None: ...

    def read(self, key: str, start: int, end: int) -> AsyncGenerator[bytes]: ...

    def open(self, stored: StoredFile) -> IO[bytes]:
        """Return a seekable file. It blocks, so use it in a thread."""

    async def delete(self, keys: Sequence[str]) -> None:
        """Delete the keys, ignoring any that is missing."""

    def listing(self) -> AsyncIterator[list[StoredFile]]: ...

    async def tidy(self) -> None:
        """Remove what the writes of a process that died have left."""


async def read_json(store: BlobStore, key: str, model: type[M]) -> M | None:
    if (found := await store.find(key)) is None:
        return None
    chunks = store.read(key, 0, min(found.size, _LONGEST_JSON))
    try:
        return model.model_validate_json(b"".join([c async for c in chunks] if found.size else []))
    except ValidationError:
        raise BlobsUnavailable(
            f"{key} in {store.name} is damaged, or from a newer piecework. Upgrade piecework, "
            "or restore that file."
        ) from None


async def check_round_trip(store: BlobStore) -> None:
    """Write, read and delete a trial object."""
    key, content = f"{INCOMING}/probe-{uuid.uuid4().hex}", b"piecework"
    await store.write(key, io.BytesIO(content))
    try:
        if b"".join([chunk async for chunk in store.read(key, 0, len(content))]) != content:
            raise BlobsUnavailable(f"{store.name} gave back other bytes than it was given.")
    finally:
        await store.delete([key])


def key_of(cid: str, generation: int) -> str:
    # Every CID starts with the same seven letters and a skewed eighth.
    return f"{cid[8:10]}/{cid}" + (f".{generation}" if generation else "")


def blob_at(key: str) -> tuple[bytes, int] | None:
    """Return the CID and generation in a key, or None for any other file."""
    if (found := _KEY.fullmatch(key)) and is_cid(found[1]):
        cid, generation = found[1], int(found[2] or 0)
        if key == key_of(cid, generation):
            return cid.encode(), generation
    return None
