"""Backpressure: the limits on what callers may use of this process's connections, memory and RPC.

Wallets are free (Sybil), so every limit has a total. Part of each is reserved for wallets that have
paid for a job. None applies to a provider: curation admitted it, and it may have a job to settle.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from piecework.node.errors import ApiError, busy, problem_in
from piecework.node.settings import NodeSettings
from piecework.runtime.http.connections import Connections, connections_that_fit
from piecework.runtime.limits import ConcurrencyLimit, Exceeded, TokenBucket

MAX_BODY_BYTES_HELD = 256 * 2**20
# Some clients log in for each call.
LOGINS_PER_SECOND, LOGIN_BURST = 100, 2_000
RPC_BURST_SECS = 500
LOOKUPS_AT_ONCE = 16


@dataclass(frozen=True)
class Caller:
    """An authenticated wallet and its tier, or an anonymous caller."""

    wallet: str | None = None
    has_paid: bool = False
    is_provider: bool = False


ANONYMOUS = Caller()


class TieredLimit:
    """A concurrency limit whose last quarter is reserved for paying wallets, a `share` each."""

    def __init__(self, size: int, what: str, code: str, share: int | None = None) -> None:
        def error(exceeded: Exceeded) -> ApiError:
            who = "wallet" if exceeded.per_key else "node"
            message = f"This {who} is at its limit of {exceeded.limit:,} {what} at once."
            return busy(f"{message} Try again shortly.", code)

        self._limit = ConcurrencyLimit(size, error, per_key=share or size // 64)

    @property
    def size(self) -> int:
        return self._limit.size

    @size.setter
    def size(self, size: int) -> None:
        self._limit.size = size

    @property
    def used(self) -> int:
        return self._limit.used

    def fits(self, amount: int) -> bool:
        """Return whether even an anonymous caller could hold `amount` now."""
        return not self._limit.exceeded(amount, reserved=self.size // 4)

    def hold(self, amount: int = 1, caller: Caller = ANONYMOUS) -> AbstractContextManager[None]:
        """Hold `amount` until the block ends, or raise a 429."""
        if caller.is_provider:
            return nullcontext()
        return self._limit.hold(amount, caller.wallet, 0 if caller.has_paid else self.size // 4)


class TieredRate:
    """A rate limit for everyone, and as much again that is reserved for paying wallets."""

    def __init__(self, per_second: float, burst: int, what: str, code: str) -> None:
        self._common = TokenBucket(per_second, burst)
        self._reserved = TokenBucket(per_second, burst)
        self._shares = TokenBucket(per_second / 100, max(burst // 50, 8))
        self._message = f"This node is at its limit of {per_second:g} {what} a second."
        self._code = code

    @property
    def left(self) -> float:
        """The tokens that even an anonymous caller could take now."""
        return self._common.left()

    def take(self, amount: int, caller: Caller = ANONYMOUS) -> None:
        """Take `amount` tokens, or raise a 429."""
        if caller.is_provider or self._common.take(tokens=amount):
            return
        has_share = caller.has_paid and self._shares.left(caller.wallet) >= amount
        if not (has_share and self._reserved.take(tokens=amount)):
            raise busy(f"{self._message} Try again shortly.", self._code)
        self._shares.adjust(caller.wallet, -amount)

    def refund(self, amount: int, caller: Caller) -> None:
        """Return tokens whose use turned out to be for accepted work."""
        if self._shares.is_full(caller.wallet):
            self._common.adjust(None, amount)
        else:
            self._reserved.adjust(None, amount)
            self._shares.adjust(caller.wallet, amount)


class Limits:
    """All of the limits. They add up to fewer than the connections, so one can always be closed."""

    def __init__(self, settings: NodeSettings) -> None:
        most = connections_that_fit(settings.max_connections)
        self.connections = Connections(most)
        self.waits = TieredLimit(most // 2, "places for waits", "too_many_waits")
        self.writes = TieredLimit(most // 4, "requests that wait for a block", "too_many_writes")
        self.lookups = TieredLimit(
            most // 8, "requests that wait for the chain", "too_many_lookups"
        )
        self.searches = TieredLimit(max(most // 32, 2), "searches", "too_many_searches")
        self.early_orders = TieredLimit(
            most // 8, "orders that are held until they fit", "order_early"
        )
        self.body_bytes = TieredLimit(
            MAX_BODY_BYTES_HELD, "bytes of bodies", "too_many_bodies", 24 * 2**20
        )
        rate = settings.max_rpc_rate
        self.rpc_calls = TieredRate(
            rate, round(rate * RPC_BURST_SECS), "reads of the chain for callers", "rpc_rate"
        )
        self.logins = TieredRate(LOGINS_PER_SECOND, LOGIN_BURST, "logins", "login_rate")
        self.rejections: Counter[str] = Counter()
        """The count of rejected requests and operations, by error code."""
        self._looking_up = asyncio.Semaphore(LOOKUPS_AT_ONCE)

    def count_rejection(self, error: ApiError) -> None:
        """Count an error for the metrics, if a limit or an outage caused it."""
        if error.status in (408, 413, 429, 503):
            problem = problem_in(error)
            self.rejections[problem.code or problem.type] += 1

    @asynccontextmanager
    async def reading_chain(
        self, calls: int, who: Callable[[], Awaitable[Caller]] | None = None
    ) -> AsyncIterator[Caller]:
        """Charge `calls` RPC calls, or raise a 429. `who` is called only near the limit.

        Callers' reads run a few at a time, so that the relayer's never queue behind them.
        """
        plenty = self.lookups.fits(1) and self.rpc_calls.left >= calls
        caller = ANONYMOUS if plenty or who is None else await who()
        with self.lookups.hold(1, caller):
            self.rpc_calls.take(calls, caller)
            async with self._looking_up:
                yield caller
