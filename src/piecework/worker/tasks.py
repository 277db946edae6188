"""From a job's location to a task that a back end may be given, or the reason why not."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import TypeVar

from nacl.public import PrivateKey

from piecework.nodeapi import NodeClient, ResponseTooLarge
from piecework.protocol.bounded_json import TASK_LIMITS, TooManyValues, parse_json
from piecework.protocol.container import (
    SealError,
    commitment_of,
    decrypt_container,
    open_container,
    require_commitment,
    seal,
)
from piecework.protocol.errors import InvalidInput
from piecework.protocol.payloads import BadEnvelope, Task, units_in_of
from piecework.worker.backends.base import Refusal
from piecework.worker.ledger import Row

T = TypeVar("T")

# Below this, a thread costs more than it spares the event loop.
SMALL_BYTES = 64 * 2**10
# JSON can grow twentyfold when it is parsed, so slots alone do not bound the memory.
OPEN_BYTES = 64 * 2**20


class Containers:
    """Fetches containers, and limits how much of them is open at once."""

    def __init__(self, link: NodeClient) -> None:
        self._link = link
        self._one_oversized = asyncio.Lock()
        self._open_bytes = 0
        self._closed_one = asyncio.Event()

    async def fetch(self, task_cid: str, c: bytes, max_bytes: int) -> bytes | None:
        """The container that `c` names, or None if it is that one and passes `max_bytes`."""
        try:
            return await self._checked(await self._link.download(task_cid, max_bytes=max_bytes), c)
        except ResponseTooLarge:
            async with self._one_oversized:
                await self._checked(await self._link.download(task_cid), c)
            return None

    @asynccontextmanager
    async def room_for(self, container: bytes | None) -> AsyncIterator[None]:
        """Small containers never wait for large ones, and any size fits alone."""
        size = len(container) if container and len(container) > SMALL_BYTES else 0
        while size and self._open_bytes and self._open_bytes + size > OPEN_BYTES:
            self._closed_one.clear()
            await self._closed_one.wait()
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_bytes -= size
            self._closed_one.set()

    @staticmethod
    async def _checked(container: bytes, c: bytes) -> bytes:
        require_commitment(await by_size(container, lambda: commitment_of(container)), c)
        return container


async def by_size(data: bytes, work: Callable[[], T]) -> T:
    """Do `work` on `data` here if it is small, and in a thread if not."""
    return work() if len(data) <= SMALL_BYTES else await asyncio.to_thread(work)


class Unservable(Refusal):
    """A task is refused before any back end sees it."""

    def __init__(self, code: str, detail: str, result_key: bytes | None = None) -> None:
        super().__init__(code, detail)
        self.result_key = result_key


def read_task(container: bytes, row: Row, key: PrivateKey | bytes) -> Task:
    """`key` is our box key, or the task's own as the node released it."""
    try:
        if isinstance(key, PrivateKey):
            plaintext = open_container(container, row.owner, key)
        else:
            plaintext = decrypt_container(container, key)
    except SealError as error:
        raise Unservable("cannot_open", str(error)) from None
    try:
        task = Task.decode(plaintext, row.owner)
    except TooManyValues as error:
        raise Unservable("task_too_large", f"The task {error.cause}.") from None
    except BadEnvelope as error:
        raise Unservable("bad_envelope", str(error), _result_key_in(plaintext)) from None
    if not _can_seal_to(task.result_key):
        raise Unservable("bad_envelope", "Nothing can be sealed to the task's result_key.")
    try:
        needed = units_in_of(task.input)
    except InvalidInput as error:
        raise Unservable("bad_envelope", str(error), task.result_key) from None
    if row.order.units_in < needed:
        raise Unservable(
            "units_too_low",
            f"The order declares units_in of {row.order.units_in:,}, and its input is {needed:,}.",
            task.result_key,
        )
    return task


def _result_key_in(plaintext: bytes) -> bytes | None:
    """A bad envelope may still say where the reason should be sealed to."""
    try:
        key = bytes.fromhex(parse_json(plaintext, TASK_LIMITS)["result_key"])
    except (ValueError, LookupError, TypeError):
        return None
    return key if len(key) == 32 and _can_seal_to(key) else None


@lru_cache(maxsize=1024)
def _can_seal_to(key: bytes) -> bool:
    try:
        seal(key, b"")
    except SealError:
        return False
    return True
