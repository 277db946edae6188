"""What a client has seen of one provider's service of one model."""

from dataclasses import dataclass

from piecework.client.routing.choice import Speed
from piecework.runtime.retry import Backoff

# How long a provider is avoided after each failure in a row.
AVOIDANCE = Backoff(first=15, longest=900)
# A worker gives these for the request's own fault, or the caller's, so another would do the same.
_REQUEST_FAULTS = frozenset(
    {"invalid_input", "input_too_long", "bad_request", "task_too_large", "result_too_large"}
    | {"units_mismatch", "units_too_low", "request_id_reused", "slow_reader"}
)


def is_providers_fault(code: str | None) -> bool:
    return code not in _REQUEST_FAULTS


@dataclass(slots=True)
class ProviderHistory:
    failures: int = 0
    avoided_until: float = 0
    """In Unix seconds, since other processes read it."""
    calls: int = 0
    """This client's calls in flight."""
    orders: int = 0
    """This client's latest orders, which the node's count of free slots may not show yet."""
    free_slots: int | None = None
    most_free_slots: int = 0
    speed: Speed | None = None

    @property
    def in_flight(self) -> int:
        return self.calls + self.orders

    @property
    def slots(self) -> int | None:
        """The free slots, and those that the node may already have counted our orders in."""
        if self.free_slots is None:
            return None
        return min(self.free_slots + self.orders, self.most_free_slots)

    def is_avoided(self, now: float) -> bool:
        """Return whether to pass it over. After its backoff, it gets one request at a time."""
        return bool(self.failures) and (now < self.avoided_until or self.in_flight > 0)

    def note_failure(self, now: float) -> bool:
        """Return whether it counted. Requests that fail together count once."""
        if now < self.avoided_until:
            return False
        self.failures += 1
        self.avoided_until = now + AVOIDANCE.delay(self.failures)
        return True

    def note_free_slots(self, count: int) -> None:
        self.free_slots, self.most_free_slots = count, max(count, self.most_free_slots)

    def note_speed(self, latency: float, duration: float, units: int) -> None:
        newest = Speed(latency, duration, units / max(duration, 1e-6))
        self.speed = self.speed.after(newest) if self.speed else newest
