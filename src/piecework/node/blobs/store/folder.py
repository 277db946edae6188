"""Blobs in a folder, which several processes may share."""

import asyncio
import io
import os
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from piecework.node.blobs.store.base import INCOMING, BlobsUnavailable, StoredFile
from piecework.runtime.files import place_new, sync

T = TypeVar("T")

# A file that is being written changes all the time.
ABANDONED_SECS = 3_600
_CHUNK = 256 * 2**10


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._folder = folder
        self._incoming = folder / INCOMING

    async def write(self, key: str, file: IO[bytes]) -> None:
        await self._do(self._write, key, file, os.replace)

    async def create(self, key: str, content: bytes) -> None:
        await self._do(self._write, key, io.BytesIO(content), _place_if_absent)

    async def find(self, key: str) -> StoredFile | None:
        return await self._do(self._find, key)

    async def read(self, key: str, start: int, end: int) -> AsyncGenerator[bytes]:
        with await self._do(self._open, key) as file:
            file.seek(start)
            while start < end and (chunk := await self._do(file.read, min(_CHUNK, end - start))):
                start += len(chunk)
                yield chunk

    def open(self, stored: StoredFile) -> IO[bytes]:
        return self._open(stored.key)

    async def delete(self, keys: Sequence[str]) -> None:
        await self._do(self._delete, keys)

    async def listing(self) -> AsyncIterator[list[StoredFile]]:
        for part in await self._do(lambda: list(self._folder.glob("??"))):
            yield await self._do(self._list, part)

    async def tidy(self) -> None:
        await self._do(self._tidy)

    async def _do(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return await asyncio.to_thread(work, *args)
        except OSError as error:
            message = f"The blobs' folder {self.name} cannot be used: {error.strerror}."
            raise BlobsUnavailable(message) from None

    def _write(self, key: str, source: IO[bytes], place: Callable[[Path, Path], None]) -> None:
        path = self._folder / key
        path.parent.mkdir(exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=self._incoming)
        try:
            with os.fdopen(descriptor, "wb") as file:
                shutil.copyfileobj(source, file)
                file.flush()
                os.fsync(descriptor)
            place(Path(temporary), path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        for folder in {self._folder, path.parent}:
            sync(folder)

    def _open(self, key: str) -> IO[bytes]:
        return (self._folder / key).open("rb")

    def _find(self, key: str) -> StoredFile | None:
        try:
            facts = (self._folder / key).stat()
        except FileNotFoundError:
            return None
        return StoredFile(key, facts.st_size, facts.st_mtime)

    def _delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)

    def _list(self, part: Path) -> list[StoredFile]:
        found = (self._find(f"{part.name}/{path.name}") for path in part.glob("*"))
        return [each for each in found if each is not None]

    def _tidy(self) -> None:
        for path in self._incoming.glob("*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - ABANDONED_SECS:
                    path.unlink()


def _place_if_absent(temporary: Path, path: Path) -> None:
    with suppress(FileExistsError):
        place_new(temporary, path)
