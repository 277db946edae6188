"""Responses that are kept for a repeated request, so that a call is paid for once.

Each is encrypted with a key made from its request, which is never stored. So nobody who has the
file, the provider included, can read a response without having the request.
"""

import asyncio
import hashlib
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from piecework.protocol.channels.messages import Call
from piecework.worker.backends.base import Refusal
from piecework.worker.channels.store import ChannelStore

_BILLING = struct.Struct(">I16s")


class KeptResponse(NamedTuple):
    body: bytes
    units_out: int
    charge: int


class ResponseKey:
    """Names a response by its client's key and not by its channel, which a retry may change."""

    __slots__ = ("box", "lookup")

    def __init__(self, client: str, call: Call, request_hash: bytes) -> None:
        request = client.encode() + call.request_id
        self.lookup = hashlib.blake2b(request, digest_size=16, person=b"lookup").digest()
        content = request + request_hash + call.units_in.to_bytes(4) + call.model.encode()
        self.box = SecretBox(hashlib.blake2b(content, digest_size=32, person=b"response").digest())


class KeptResponses:
    def __init__(self, store: ChannelStore) -> None:
        self._store = store
        self._running: dict[bytes, asyncio.Event] = {}

    @asynccontextmanager
    async def exclusive(self, key: ResponseKey) -> AsyncIterator[None]:
        """Wait until no other call with this request id is running, and keep others waiting."""
        while running := self._running.get(key.lookup):
            await running.wait()
        self._running[key.lookup] = asyncio.Event()
        try:
            yield
        finally:
            self._running.pop(key.lookup).set()

    def find(self, key: ResponseKey) -> KeptResponse | None:
        if (sealed := self._store.find_response(key.lookup)) is None:
            return None
        try:
            plaintext = key.box.decrypt(sealed)
        except CryptoError:
            raise Refusal(
                "request_id_reused", "This request id was used for another request. Use a new one."
            ) from None
        units_out, charge = _BILLING.unpack_from(plaintext)
        return KeptResponse(plaintext[_BILLING.size :], units_out, int.from_bytes(charge))

    def keep(self, key: ResponseKey, response: KeptResponse) -> None:
        """Keep a response. Charge for it before any `await`, so that both are written together."""
        billing = _BILLING.pack(response.units_out, response.charge.to_bytes(16))
        self._store.keep_response(key.lookup, bytes(key.box.encrypt(billing + response.body)))
