"""Which of several endpoints to use. No I/O. Times are seconds on a monotonic clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from piecework.runtime.retry import Backoff

Fault = Literal["unreachable", "rate_limited"]
Trouble = Literal["unreachable", "rate_limited", "behind", "stuck", "wrong_chain"]

# A slow chain takes that long for a block or two, so both measures are needed.
_FEW_BLOCKS, _FAR_SECONDS = 2, 20
_MOST_BLOCKS_A_SECOND = 100
_LEVEL_SECONDS = 2


@dataclass(frozen=True, slots=True)
class FailoverTiming:
    check_every: float = 5.0
    probe_timeout: float = 5.0
    stuck_after: float = 15.0
    """How long a head may stand still while another endpoint's is higher."""
    probation: float = 15.0
    """How long an endpoint must be well to be gone back to. It doubles with each relapse."""
    longest_probation: float = 600.0


DEFAULT_TIMING = FailoverTiming()


class Head(NamedTuple):
    number: int
    timestamp: int

    def leads(self, other: "Head") -> bool:
        """Return whether this head is ahead, by no more blocks than the time between allows."""
        seconds = self.timestamp - other.timestamp + _FAR_SECONDS
        return 0 < self.number - other.number <= _MOST_BLOCKS_A_SECOND * seconds


class EndpointHealth:
    """The health of one endpoint, which is identified by its position in the list."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.chain_id: int | None = None
        self.head: Head | None = None
        self.fault: Fault | None = None
        self.unfit: Literal["behind", "stuck", "wrong_chain"] | None = None
        """Why its responses must not be used, even if no other endpoint responds."""
        self.passed_at: float | None = None
        """Since when its head has stood below another's."""
        self.troubled_at = -math.inf
        self.left_at = -math.inf
        self.relapses = 0

    @property
    def trouble(self) -> Trouble | None:
        return self.unfit or self.fault

    @property
    def head_block(self) -> int | None:
        return None if self.head is None else self.head.number

    @property
    def is_usable(self) -> bool:
        return self.head is not None and self.unfit is None

    def saw(self, chain_id: int, head: Head) -> None:
        if head.number != self.head_block:
            self.head, self.passed_at = head, None
        self.chain_id, self.fault = chain_id, None

    def leave(self, now: float, timing: FailoverTiming) -> None:
        is_relapse = now - self.left_at < 2 * timing.longest_probation
        self.relapses, self.left_at = self.relapses + 1 if is_relapse else 0, now


H = TypeVar("H", bound=EndpointHealth)


def update_health(
    endpoints: Sequence[EndpointHealth], chain_id: int | None, now: float, timing: FailoverTiming
) -> None:
    """Mark the unfit endpoints. The last head of one that is down still counts."""
    ours = [each.head for each in endpoints if each.head and each.chain_id == chain_id]
    for each in endpoints:
        if each.head is not None and each.chain_id != chain_id:
            each.unfit = "wrong_chain"
        elif each.head is not None and each.fault is None:
            each.unfit = _lag_of(each, each.head, ours, now, timing)
        if each.trouble is not None:
            each.troubled_at = now


def _lag_of(
    endpoint: EndpointHealth, head: Head, others: Sequence[Head], now: float, timing: FailoverTiming
) -> Literal["behind", "stuck"] | None:
    best = max((other for other in others if other.leads(head)), default=None)
    if best is None:
        endpoint.passed_at = None
        return None
    if endpoint.passed_at is None:
        endpoint.passed_at = now
    if best.number - head.number > _FEW_BLOCKS and best.timestamp - head.timestamp > _FAR_SECONDS:
        return "behind"
    return "stuck" if now - endpoint.passed_at > timing.stuck_after else None


def choose(endpoints: Sequence[H], current: H, now: float, timing: FailoverTiming) -> H:
    """Return the endpoint to use: the current one, until an earlier one has fully recovered."""
    well = [each for each in endpoints if each.is_usable and each.fault is None]
    proven = [each for each in well if now - each.troubled_at >= _probation(each, timing)]
    if current not in well:
        return next(iter(proven + well), current)
    earlier = (each for each in proven if each.number < current.number)
    return next((each for each in earlier if _is_level(each.head, current.head)), current)


def _probation(endpoint: EndpointHealth, timing: FailoverTiming) -> float:
    return Backoff(timing.probation, timing.longest_probation).delay(endpoint.relapses + 1)


def _is_level(head: Head | None, other: Head | None) -> bool:
    assert head is not None
    assert other is not None
    return not other.leads(head) or other.timestamp - head.timestamp <= _LEVEL_SECONDS
