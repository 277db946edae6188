"""Finality: how many confirmations a block needs, and which block has them."""

import math
import time

from piecework.chain.errors import RpcError
from piecework.chain.rpc.blocks import finalized_height, find_header, head_height
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.idle import is_idle, makes_blocks_on_demand
from piecework.keys.accounts import DEVELOPMENT_CHAIN_ID

DEFAULT_CONFIRMATIONS = 12
# What a wait for confirmations allows for each, before it takes the chain to have stopped.
SLOWEST_BLOCK_SECS = 15
# Where no block comes without a transaction, each such wait counts as one. A busy Nitro makes four.
IDLE_BLOCK_SECS = 1.0
_CLOCK_SKEW_SECS = 60


class Confirmations:
    def __init__(
        self, rpc: Rpc, chain_id: int, confirmations: int | None, max_age: float = 0.5
    ) -> None:
        self._rpc = rpc
        self._confirmations = confirmations or (1 if chain_id == DEVELOPMENT_CHAIN_ID else None)
        # Hardhat calls its head finalized, so a number that was asked for is always waited for.
        self._trusts_finalized = self._confirmations is None
        self._is_stated = confirmations is not None
        self._max_age = max_age
        self._head = self._height = 0
        self._read_at = -math.inf
        self._head_seen_at = time.monotonic()
        self._may_idle = True

    async def confirmations(self) -> int:
        """Return the number of blocks, its own included, that confirm a transaction."""
        if self._confirmations is None:
            self._confirmations = 1 if await self._mines_on_demand() else DEFAULT_CONFIRMATIONS
        return self._confirmations

    async def is_development(self) -> bool:
        """Return whether this is a local chain with no reorgs. A stated number says otherwise."""
        return not self._is_stated and await self.confirmations() == 1

    async def height(self) -> int:
        """Return the newest confirmed block. By default, a finalized one needs no confirmations."""
        if time.monotonic() - self._read_at >= self._max_age:
            confirmations = await self.confirmations()
            head = await head_height(self._rpc)
            may_be_sooner = self._trusts_finalized and confirmations > 1
            finalized = await finalized_height(self._rpc) if may_be_sooner else None
            idle_blocks = await self._idle_blocks(head) if may_be_sooner else 0
            deep = min(head, head + 1 + idle_blocks - confirmations)
            self._head, self._height = head, max(deep, finalized or 0)
            self._read_at = time.monotonic()
        return self._height

    async def covers_the_head(self) -> bool:
        return await self.height() >= self._head

    async def _idle_blocks(self, head: int) -> int:
        """Return how many blocks the time since `head` stands for, on a chain that is idle."""
        if head != self._head:
            self._head_seen_at = time.monotonic()
        waited = time.monotonic() - self._head_seen_at
        if waited < IDLE_BLOCK_SECS or not self._may_idle:
            return 0
        if (header := await find_header(self._rpc, head)) is None:
            return 0
        self._may_idle = makes_blocks_on_demand(header)
        if not await is_idle(self._rpc, header):
            return 0
        age = time.time() - header.timestamp - _CLOCK_SKEW_SECS
        return int(max(waited, age) / IDLE_BLOCK_SECS)

    async def _mines_on_demand(self) -> bool:
        """Detect an automining anvil, where waiting for blocks would never end."""
        try:
            is_anvil = str(await self._rpc.call("web3_clientVersion")).startswith("anvil")
            return is_anvil and await self._rpc.call("anvil_getAutomine") is True
        except RpcError:
            return False
