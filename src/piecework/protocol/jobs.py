"""An order, the states that its job goes through, and the limits on their timing."""

from dataclasses import dataclass
from enum import IntEnum

from piecework.protocol.money import price

MAX_EXPIRY = 86_400
STANDARD_SLAS = (3_600, 86_400)
FAIL_GRACE = 300
# A claim, settle, fail or cancel is good for this long on either side of its `issued_at`.
FRESHNESS = 600
# A worker dates its claim of an unposted order so that it is good for only this long.
EARLY_CLAIM_SECS = 60
# An identity, a capacity request or an ask snapshot may be dated this far ahead.
MAX_POSTDATING = 3_600
MAX_QUOTES = 64
MAX_BATCH_LINES = 64
MAX_CAP = 2**128 - 1


class State(IntEnum):
    OPEN = 0
    CLAIMED = 1
    SETTLED = 2
    CANCELLED = 3

    @property
    def ended(self) -> bool:
        return self >= State.SETTLED


class Cause(IntEnum):
    """Why a job ended."""

    NONE = 0
    SETTLED = 1
    CANCELLED = 2
    FAILED = 3
    RECLAIMED = 4
    EXPIRED = 5


@dataclass(frozen=True, slots=True)
class Order:
    """What a client signs. The fields are in the order of the contract's tuple."""

    c: bytes
    model_id: int
    sla_secs: int
    rate_in: int
    rate_out: int
    units_in: int
    units_out: int
    designated: int
    expires_at: int

    @property
    def cap(self) -> int:
        return price(self.rate_in, self.units_in, self.rate_out, self.units_out)

    @property
    def values(self) -> tuple[bytes, int, int, int, int, int, int, int, int]:
        return (
            self.c,
            self.model_id,
            self.sla_secs,
            self.rate_in,
            self.rate_out,
            self.units_in,
            self.units_out,
            self.designated,
            self.expires_at,
        )


@dataclass(frozen=True, slots=True)
class Ask:
    """A provider's price for one model at one SLA. Two zero rates withdraw it."""

    model_id: int
    sla: int
    rate_in: int
    rate_out: int

    @property
    def values(self) -> tuple[int, int, int, int]:
        return (self.model_id, self.sla, self.rate_in, self.rate_out)


def effective_cap(reputation: int, requested: int, ceiling: int) -> int:
    """Return how many jobs a provider may hold claimed at once."""
    if ceiling == 0:
        return 0
    return max(1, reputation * min(requested, ceiling) // 1000)
