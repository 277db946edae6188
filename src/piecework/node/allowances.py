"""Limits on how much gas one wallet can make the relayer spend."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field


class Allowance:
    """A token bucket for each key."""

    def __init__(
        self, per_second: float, burst: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._per_second = per_second
        self._burst = burst
        self._clock = clock
        self._buckets: dict[Hashable, tuple[float, float]] = {}

    def left(self, key: Hashable) -> float:
        now = self._clock()
        tokens, at = self._buckets.get(key, (self._burst, now))
        return min(self._burst, tokens + (now - at) * self._per_second)

    def adjust(self, key: Hashable, tokens: int) -> None:
        self._buckets[key] = (self.left(key) + tokens, self._clock())

    def take(self, key: Hashable) -> bool:
        if self.left(key) < 1:
            return False
        self.adjust(key, -1)
        return True

    def forget_full(self) -> None:
        """Wallets are free, so the table must not keep every one that it has seen."""
        self._buckets = {k: v for k, v in self._buckets.items() if self.left(k) < self._burst}


@dataclass
class Allowances:
    orders: Allowance = field(default_factory=lambda: Allowance(1000, 10_000))
    transfers: Allowance = field(default_factory=lambda: Allowance(0.1, 30))
    provider_updates: Allowance = field(default_factory=lambda: Allowance(0.1, 100))
    hand_backs: Allowance = field(default_factory=lambda: Allowance(1, 1000))

    def forget_full(self) -> None:
        for allowance in (self.orders, self.transfers, self.provider_updates, self.hand_backs):
            allowance.forget_full()
