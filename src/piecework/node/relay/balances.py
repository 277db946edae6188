"""The relayer keys' native balances, read once for both the reserve and the sender pool."""

import math
import time
from collections.abc import Sequence

from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.transactions import native_balance
from piecework.runtime.tasks import all_of


class RelayerBalances:
    def __init__(self, rpc: Rpc, addresses: Sequence[str]) -> None:
        self._rpc = rpc
        self._addresses = addresses
        self._read_at = -math.inf
        self.wei: dict[str, int] = {}
        """Wei by address, as last read."""

    async def read(self, max_age: float = 0) -> None:
        started = time.monotonic()
        if started - self._read_at < max_age:
            return
        amounts = await all_of(native_balance(self._rpc, address) for address in self._addresses)
        # A slow reading must not replace one that began later.
        if started >= self._read_at:
            self.wei, self._read_at = dict(zip(self._addresses, amounts, strict=True)), started
