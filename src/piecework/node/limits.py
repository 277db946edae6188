"""What callers may take of this process: its connections, its memory and its RPC calls.

Wallets are free, so every limit has a total. Part of each is kept for wallets that have paid for a
job, and none applies to a provider's own session: curation admitted it, and it may have a settle.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from piecework.node.admission.rate_limits import Allowance
from piecework.node.admission.sponsored_gas_queries import Denial
from piecework.node.errors import busy
from piecework.node.settings import NodeSettings
from piecework.runtime.http.connections import Connections, connections_that_fit

MAX_BODY_BYTES_HELD = 256 * 2**20
# Some clients log in for each call.
LOGINS_PER_SECOND, LOGIN_BURST = 100, 2_000
RPC_BURST_SECS = 500
LOOKUPS_AT_ONCE = 16


@dataclass(frozen=True)
class Caller:
    """A wallet that has proved itself, or nobody."""

    wallet: str | None = None
    has_paid: bool = False
    is_provider: bool = False


ANYBODY = Caller()


class Room:
    """So much of something at once. The last quarter is for paying wallets, a `share` each."""

    def __init__(self, size: int, what: str, code: str, share: int | None = None) -> None:
        self.size = size
        self._share = share or size // 64
        self.used = 0
        self._what = what
        self._code = code
        self._held: Counter[str] = Counter()

    def fits(self, amount: int) -> bool:
        return self._limit_passed(amount, ANYBODY) is None

    @contextmanager
    def place(self, amount: int = 1, caller: Caller = ANYBODY) -> Iterator[None]:
        if caller.is_provider:
            yield
            return
        if limit := self._limit_passed(amount, caller):
            raise busy(f"{limit} {self._what} at once. Try again shortly.", self._code)
        self._adjust(amount, caller)
        try:
            yield
        finally:
            self._adjust(-amount, caller)

    def _limit_passed(self, amount: int, caller: Caller) -> str | None:
        most = self.size if caller.has_paid else self.size - self.size // 4
        if self.used + amount > most:
            return f"This node is at its limit of {most:,}"
        share = max(self._share, amount)
        if caller.wallet is not None and self._held[caller.wallet] + amount > share:
            return f"This wallet is at its limit of {share:,}"
        return None

    def _adjust(self, amount: int, caller: Caller) -> None:
        self.used += amount
        if caller.wallet is not None:
            self._held[caller.wallet] += amount
            if not self._held[caller.wallet]:
                del self._held[caller.wallet]


class Ration:
    """So much of something a second for anybody, and as much again for wallets that have paid."""

    def __init__(self, per_second: float, burst: int, what: str, code: str) -> None:
        self._pools = Allowance(per_second, burst)
        self._wallets = Allowance(per_second / 100, max(burst // 50, 8))
        self._message = f"This node is at its limit of {per_second:g} {what} a second."
        self._code = code

    @property
    def left(self) -> float:
        return self._pools.left("anybody")

    def take(self, amount: int, caller: Caller = ANYBODY) -> None:
        if caller.is_provider:
            return
        if self.left >= amount:
            self._pools.adjust("anybody", -amount)
        elif caller.has_paid and self._kept_for(caller) >= amount:
            self._pools.adjust("paying", -amount)
            self._wallets.adjust(caller.wallet, -amount)
        else:
            raise busy(f"{self._message} Try again shortly.", self._code)

    def give_back(self, amount: int, caller: Caller) -> None:
        """What `take` was given, once it has turned out to be for work."""
        if self._wallets.is_full(caller.wallet):
            self._pools.adjust("anybody", amount)
        else:
            self._pools.adjust("paying", amount)
            self._wallets.adjust(caller.wallet, amount)

    def _kept_for(self, caller: Caller) -> float:
        return min(self._pools.left("paying"), self._wallets.left(caller.wallet))


class Limits:
    """The rooms add up to less than the connections, so some connection can always give way."""

    def __init__(self, settings: NodeSettings) -> None:
        most = connections_that_fit(settings.max_connections)
        self.connections = Connections(most)
        self.waits = Room(most // 2, "places for waits", "too_many_waits")
        self.writes = Room(most // 4, "requests that wait for a block", "too_many_writes")
        self.lookups = Room(most // 8, "requests that wait for the chain", "too_many_lookups")
        self.searches = Room(max(most // 32, 2), "searches", "too_many_searches")
        self.early_orders = Room(most // 8, "orders that are held until they fit", "order_early")
        self.body_bytes = Room(
            MAX_BODY_BYTES_HELD, "bytes of bodies", "too_many_bodies", 24 * 2**20
        )
        rate = settings.max_rpc_rate
        self.rpc_calls = Ration(
            rate, round(rate * RPC_BURST_SECS), "reads of the chain for callers", "rpc_rate"
        )
        self.logins = Ration(LOGINS_PER_SECOND, LOGIN_BURST, "logins", "login_rate")
        self.refusals: Counter[str] = Counter()
        """Of requests and of operations, by code."""
        self.denials: dict[Hashable, dict[str, Denial]] = {}
        """Under the latest moment alone, the wallets whose orders the gas budget has refused."""
        self._looking_up = asyncio.Semaphore(LOOKUPS_AT_ONCE)

    @asynccontextmanager
    async def reading_chain(
        self, calls: int, who: Callable[[], Awaitable[Caller]] | None = None
    ) -> AsyncIterator[Caller]:
        """Callers' reads go a few at a time, so that the relayer's never queue behind them."""
        plenty = self.lookups.fits(1) and self.rpc_calls.left >= calls
        caller = ANYBODY if plenty or who is None else await who()
        with self.lookups.place(1, caller):
            self.rpc_calls.take(calls, caller)
            async with self._looking_up:
                yield caller
