"""A token bucket for rates, and a concurrency limit for what is held at once."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

# Keys such as wallets cost nothing to make. Past this many, the least recently used is reset.
MAX_KEYS = 50_000


class TokenBucket:
    """A rate limit, with one bucket for each key. Leave the key out for a single bucket."""

    def __init__(
        self, per_second: float, burst: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.per_second = per_second
        self.burst = burst
        self._clock = clock
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._buckets)

    def left(self, key: Hashable = None) -> float:
        """Return the tokens in the bucket, which are negative while it is overdrawn."""
        now = self._clock()
        tokens, at = self._buckets.get(key, (self.burst, now))
        return min(self.burst, tokens + (now - at) * self.per_second)

    def is_full(self, key: Hashable = None) -> bool:
        return self.left(key) >= self.burst

    def take(self, key: Hashable = None, tokens: int = 1) -> bool:
        """Take the tokens if they are all there, and return whether they were."""
        if self.left(key) < tokens:
            return False
        self.adjust(key, -tokens)
        return True

    def adjust(self, key: Hashable, tokens: int) -> None:
        """Refund tokens or, with a negative number, charge them even into overdraft."""
        self._buckets[key] = (self.left(key) + tokens, self._clock())
        self._buckets.move_to_end(key)
        if len(self._buckets) > MAX_KEYS:
            self._buckets.popitem(last=False)

    def forget_full(self) -> None:
        """Free the memory of the buckets that have refilled."""
        for key in list(filter(self.is_full, self._buckets)):
            del self._buckets[key]


class Exceeded(NamedTuple):
    """The limit that a request would pass: the total, or else its key's share."""

    limit: float
    per_key: bool


class ConcurrencyLimit:
    """At most `size` units held at once, and `per_key` by one key. It rejects and never queues."""

    def __init__(
        self, size: int, error: Callable[[Exceeded], Exception], per_key: float = math.inf
    ) -> None:
        self.size = size
        self.per_key = per_key
        self.used = 0
        self._error = error
        self._held: Counter[Hashable] = Counter()

    def exceeded(self, amount: int = 1, key: Hashable = None, reserved: int = 0) -> Exceeded | None:
        """Return the limit that holding `amount` would pass, with `reserved` units out of reach."""
        if self.used + amount > self.size - reserved:
            return Exceeded(self.size - reserved, per_key=False)
        # A key that holds nothing may take one amount that is larger than its share.
        share = max(self.per_key, amount)
        if key is not None and self._held[key] + amount > share:
            return Exceeded(share, per_key=True)
        return None

    @contextmanager
    def hold(self, amount: int = 1, key: Hashable = None, reserved: int = 0) -> Iterator[None]:
        """Hold `amount` until the block ends, or raise this limit's error."""
        if exceeded := self.exceeded(amount, key, reserved):
            raise self._error(exceeded)
        self._adjust(amount, key)
        try:
            yield
        finally:
            self._adjust(-amount, key)

    def _adjust(self, amount: int, key: Hashable) -> None:
        self.used += amount
        if key is not None:
            self._held[key] += amount
            if not self._held[key]:
                del self._held[key]
