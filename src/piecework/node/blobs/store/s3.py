"""Blobs in a bucket of S3, or of anything that speaks its protocol."""

import asyncio
import io
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO, Any, TypeVar

from obstore import exceptions
from obstore.store import S3Store
from pydantic import HttpUrl, ValidationError

from piecework.node.blobs.store.base import BlobsUnavailable, StoredFile
from piecework.protocol.errors import InvalidInput

T = TypeVar("T")

# The least that S3 allows. An upload holds this much in memory for each part under way.
PART_BYTES = 5 * 2**20
_PARTS_AT_ONCE = 2
_LONG_WRITES, _SHORT_WRITES = 4, 16
_DELETES_AT_ONCE = 16
_CHUNK = 256 * 2**10
_READ_AHEAD = 4 * 2**20
# After a request has timed out, the next ones fail at once for this long.
FAIL_FAST_SECS = 2.0
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_IN_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
# S3's error code. The rest of its response may quote the request, with its credentials.
_ERROR_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")


class BucketStore:
    def __init__(self, url: str, timeout: float) -> None:
        self.name = url
        self._timeout = timeout
        # Apart, so that a result does not wait behind other people's 200 MiB.
        self._long_writes = ThreadPoolExecutor(_LONG_WRITES, "s3-long-write")
        self._short_writes = ThreadPoolExecutor(_SHORT_WRITES, "s3-short-write")
        self._failing_until = (0.0, "")
        self._client = _client(url, timedelta(seconds=timeout))
        # A download lasts as long as its reader takes, so each of its chunks is timed instead.
        self._downloads = _client(url, timedelta(days=1))

    async def write(self, key: str, file: IO[bytes]) -> None:
        # In a thread, since a cancelled task would leave its parts in the bucket.
        def put() -> None:
            with self._errors():
                self._client.put(key, file, chunk_size=PART_BYTES, max_concurrency=_PARTS_AT_ONCE)

        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        threads = self._long_writes if size > PART_BYTES else self._short_writes
        await asyncio.get_running_loop().run_in_executor(threads, put)

    async def create(self, key: str, content: bytes) -> None:
        # Not with If-None-Match, which not every S3 interface takes on a put.
        if await self.find(key) is None:
            with self._errors():
                await self._timed(self._client.put_async(key, content))

    async def find(self, key: str) -> StoredFile | None:
        with self._errors(), suppress(FileNotFoundError, exceptions.NotFoundError):
            facts = await self._timed(self._client.head_async(key))
            return StoredFile(key, facts["size"], facts["last_modified"].timestamp())
        return None

    async def read(self, key: str, start: int, end: int) -> AsyncGenerator[bytes]:
        with self._errors():
            got = await self._timed(self._downloads.get_async(key, options={"range": (start, end)}))
        chunks = got.stream(_CHUNK)
        while True:
            with self._errors(fail_fast=False):
                chunk = await self._timed(anext(chunks, None))
            if chunk is None:
                return
            yield bytes(chunk)

    def open(self, stored: StoredFile) -> IO[bytes]:
        def read(start: int, end: int) -> bytes:
            with self._errors():
                return bytes(self._client.get_range(stored.key, start=start, end=end))

        return io.BufferedReader(_Ranges(read, stored.size), _READ_AHEAD)

    async def delete(self, keys: Sequence[str]) -> None:
        for at in range(0, len(keys), _DELETES_AT_ONCE):
            await asyncio.gather(*map(self._delete, keys[at : at + _DELETES_AT_ONCE]))

    async def listing(self) -> AsyncIterator[list[StoredFile]]:
        pages = self._client.list(chunk_size=1000)
        while True:
            with self._errors():
                page = await anext(pages, None)
            if page is None:
                return
            yield [StoredFile(f["path"], f["size"], f["last_modified"].timestamp()) for f in page]

    async def tidy(self) -> None:
        """Do nothing: the bucket's lifecycle rule removes the parts of unfinished uploads."""

    async def _delete(self, key: str) -> None:
        # For a key that is not there, GCS returns 404 where AWS returns 204.
        with self._errors(), suppress(FileNotFoundError, exceptions.NotFoundError):
            await self._client.delete_async(key)

    async def _timed(self, request: Awaitable[T]) -> T:
        async with asyncio.timeout(self._timeout):
            return await request

    @contextmanager
    def _errors(self, *, fail_fast: bool = True) -> Iterator[None]:
        until, message = self._failing_until
        if fail_fast and time.monotonic() < until:
            raise BlobsUnavailable(message)
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            message = f"{self.name} cannot be used: {_cause_of(error)}"
            if _is_timeout(error):
                self._failing_until = (time.monotonic() + FAIL_FAST_SECS, message)
            raise BlobsUnavailable(message) from None


def _is_timeout(error: Exception) -> bool:
    return isinstance(error, TimeoutError) or bool(re.search("(?i)timed ?out", str(error)))


def _cause_of(error: Exception) -> str:
    code = f" ({found[1]})" if (found := _ERROR_CODE.search(str(error))) else ""
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return f"access is denied{code}. Check the AWS_* credentials and what they may do."
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return f"the bucket or the object is not there{code}. Check the bucket's name."
    if _is_timeout(error):
        return "it did not respond in time. Check AWS_ENDPOINT_URL and the network."
    return f"a request failed{code}. Check AWS_ENDPOINT_URL, AWS_REGION and the credentials."


def _client(url: str, timeout: timedelta) -> S3Store:
    """Return a client. The library reads the other AWS_* variables by itself."""
    for name in _IN_HEADERS:
        if not re.fullmatch("[!-~]*", os.environ.get(name, "")):
            raise InvalidInput(f"{name} has a space, a line break or a letter outside ASCII.")
    endpoint = _endpoint()
    # DeleteObjects is not part of every S3 interface: GCS has none.
    config: Any = {"disable_bulk_delete": True} | ({"endpoint": endpoint} if endpoint else {})
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    try:
        return S3Store(
            bucket,
            prefix=prefix or None,
            config=config,
            client_options={"timeout": timeout, "allow_http": endpoint.startswith("http://")},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=2)},
        )
    except (exceptions.BaseError, ValueError):
        raise InvalidInput(f"The AWS_* variables are incomplete or wrong for {url}.") from None


def _endpoint() -> str:
    name = next((name for name in _ENDPOINTS if os.environ.get(name)), None)
    if name is None:
        return ""
    try:
        return str(HttpUrl(os.environ[name])).rstrip("/")
    except ValidationError:
        raise InvalidInput(f"{name} must be a URL that starts with https:// or http://.") from None


class _Ranges(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readall(self) -> bytes:
        rest = bytearray(max(self._size - self._at, 0))
        return bytes(rest[: self.readinto(rest)])

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._size)
        content = self._read(self._at, end) if self._at < end else b""
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)
