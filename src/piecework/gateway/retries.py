"""Recognises which earlier call a request retries, if any. No I/O.

OpenAI's SDKs send no idempotency key. A retry is the same bytes again with a higher
`x-stainless-retry-count`, so any count but 0 looks for its first attempt. A framework's own retry
looks like a new request, so a count of 0 takes over only a call whose answer nobody has had.
"""

import hmac
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from piecework.gateway.records import KEYED, RETRY_WINDOW_SECS, BaseCallRecord
from piecework.runtime.retry import Backoff

# The SDK pauses for 0.5 s before its first retry, and twice as long each time, up to 8 s.
DOUBLINGS = 4
SDK_BACKOFF = Backoff(0.5, 0.5 * 2**DOUBLINGS)
MARGIN_SECS = 2.0


@dataclass(frozen=True)
class Attempt:
    fingerprint: str
    retries: int
    call_id: str | None
    """Set if the caller named the call with an Idempotency-Key."""


def attempt_of(secret: bytes, endpoint: str, body: bytes, headers: Mapping[str, str]) -> Attempt:
    """Identify a request by keyed hashes, so that the records reveal nothing of a prompt."""

    def digest(purpose: str, content: bytes) -> str:
        key = hmac.digest(secret, f"piecework-gateway-v1 {purpose}".encode(), "sha256")
        return hmac.digest(key, content, "sha256").hex()

    count, key = headers.get("x-stainless-retry-count", ""), headers.get("idempotency-key")
    return Attempt(
        fingerprint=digest(endpoint, body),
        retries=int(count) if count.isdecimal() and len(count) < 10 else 0,
        call_id=KEYED + digest(KEYED, key.encode()) if key else None,
    )


def call_retried(
    attempt: Attempt, alike: Iterable[BaseCallRecord], attended: Container[str], now: float
) -> BaseCallRecord | None:
    """Return the call that `attempt` retries, among those with the same bytes.

    A call that lost its caller comes first, and then a call that has just been told to try again.
    Otherwise it is the call seen last: one whose response was lost, or whose disconnect has not
    been noticed yet. Each count is served once, so the retries of two calls never share a response.
    """

    def likelihood(record: BaseCallRecord) -> tuple[bool, bool, int, float]:
        orphaned = record.is_unanswered and record.id not in attended
        awaited = now < record.due_back
        return orphaned, awaited, record.retries if orphaned or awaited else 0, record.seen_at

    earlier = (r for r in alike if r.retries < attempt.retries and not r.id.startswith(KEYED))
    return max(earlier, key=likelihood, default=None)


def call_abandoned(
    alike: Iterable[BaseCallRecord], attended: Container[str], now: float
) -> BaseCallRecord | None:
    """Return the call that a first attempt takes over, among those with the same bytes.

    The window runs from the order, so a call that is stuck does not hold its request for ever.
    """
    since = now - RETRY_WINDOW_SECS
    left = (r for r in alike if r.is_unanswered and r.id not in attended and r.ordered_at > since)
    return min(left, key=lambda record: record.ordered_at, default=None)


def grace_after(retries: int) -> float:
    """Return the seconds within which a caller who disconnected may still retry."""
    return SDK_BACKOFF.delay(retries + 1) + MARGIN_SECS
