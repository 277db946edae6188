"""Picks a free nonce, and finds what used one from the blocks, since receipts may be missing."""

import itertools
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from piecework.chain.errors import RpcError
from piecework.chain.rpc.blocks import BlockRef
from piecework.chain.rpc.client import Rpc

_BLOCKS_AT_ONCE = 32


def free_nonce(chain_nonce: int, held: Container[int]) -> int:
    """Return the lowest nonce that nothing holds, so that gaps are filled first."""
    return next(nonce for nonce in itertools.count(chain_nonce) if nonce not in held)


class NonceUse(NamedTuple):
    tx_hash: str | None
    """None if no transaction did: an authorisation under EIP-7702 uses a nonce too."""
    block: BlockRef
    """Where it was used, or else a block by which it had been."""


@dataclass
class NonceSearch:
    """Walks back along one fork, a few blocks at a time, and keeps its place through failures."""

    sender: str
    nonce: int
    earliest: int
    """No transaction of ours with this nonce can be in an earlier block."""
    found: NonceUse | None = None
    _used_by: BlockRef | None = None
    """The block that the walk began at, if its state can be believed."""
    _next: BlockRef | None = None

    async def advance(self, rpc: Rpc, head: int) -> NonceUse | None:
        """Search on from `head`, a block that the endpoint has shown. None means not known yet."""
        for _ in range(_BLOCKS_AT_ONCE):
            if self.found is not None or not await self._read_next(rpc, head):
                break
        return self.found

    async def _read_next(self, rpc: Rpc, head: int) -> bool:
        number = await self._start(rpc, head) if self._next is None else self._next.number
        block = (
            None if number is None else await rpc.call("eth_getBlockByNumber", hex(number), True)
        )
        if number is None or block is None:
            return False
        here = BlockRef(number, block["hash"])
        if self._next is None:
            # Asked after the block was read, so that the walk starts on a fork that used it.
            if not await self._was_used_by(rpc, number):
                return False
            # The head's state may be that of a block still being made, with our transaction in it.
            self._used_by = here if number < head else None
        elif here != self._next:
            self._next = None
            return False

        ours = {
            int(each["nonce"], 16): each["hash"]
            for each in block["transactions"]
            if each["from"].lower() == self.sender
        }
        if self.nonce in ours:
            self.found = NonceUse(ours[self.nonce], here)
        elif number <= self.earliest or any(nonce < self.nonce for nonce in ours):
            if self._used_by is None:
                self._next = None
                return False
            self.found = NonceUse(None, self._used_by)
        self._next = BlockRef(number - 1, block["parentHash"])
        return True

    async def _start(self, rpc: Rpc, head: int) -> int | None:
        """Return the first block by which the nonce was used, as far as state is kept."""
        if not await self._was_used_by(rpc, head):
            return None
        unknown, used = self.earliest - 1, head
        while used - unknown > 1:
            middle = (unknown + used) // 2
            unknown, used = (
                (unknown, middle) if await self._was_used_by(rpc, middle) else (middle, used)
            )
        return used

    async def _was_used_by(self, rpc: Rpc, block: int) -> bool:
        try:
            count = await rpc.call("eth_getTransactionCount", self.sender, hex(block))
        except RpcError:
            return False
        return int(count, 16) > self.nonce
