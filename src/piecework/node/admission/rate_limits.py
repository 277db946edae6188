"""How often one wallet or provider may do something, as far as this process has seen."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

# Wallets are free. Past this many, the one that was seen longest ago starts afresh.
MAX_KEYS = 50_000


class Allowance:
    """A token bucket for each key."""

    def __init__(
        self, per_second: float, burst: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._per_second = per_second
        self._burst = burst
        self._clock = clock
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._buckets)

    def is_full(self, key: Hashable) -> bool:
        return self.left(key) >= self._burst

    def left(self, key: Hashable) -> float:
        now = self._clock()
        tokens, at = self._buckets.get(key, (self._burst, now))
        return min(self._burst, tokens + (now - at) * self._per_second)

    def adjust(self, key: Hashable, tokens: int) -> None:
        self._buckets[key] = (self.left(key) + tokens, self._clock())
        self._buckets.move_to_end(key)
        if len(self._buckets) > MAX_KEYS:
            self._buckets.popitem(last=False)

    def take(self, key: Hashable) -> bool:
        if self.left(key) < 1:
            return False
        self.adjust(key, -1)
        return True

    def forget_full(self) -> None:
        for key in list(filter(self.is_full, self._buckets)):
            del self._buckets[key]


@dataclass
class Allowances:
    orders: Allowance = field(default_factory=lambda: Allowance(1000, 10_000))
    transfers: Allowance = field(default_factory=lambda: Allowance(0.1, 30))
    provider_updates: Allowance = field(default_factory=lambda: Allowance(0.1, 100))
    hand_backs: Allowance = field(default_factory=lambda: Allowance(1, 1000))

    def forget_full(self) -> None:
        for allowance in (self.orders, self.transfers, self.provider_updates, self.hand_backs):
            allowance.forget_full()
