from itertools import islice

import pytest

from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.runtime.retry import Backoff, RetryDeadline, retry

INSTANT = Backoff(0, 0)


def failing(*errors):
    left = list(errors)

    async def attempt():
        if left:
            raise left.pop(0)
        return "done"

    return attempt


def test_delays_grow_by_the_factor_up_to_the_longest():
    backoff = Backoff(1, 300, factor=8)
    assert [backoff.delay(n) for n in (0, 1, 2, 3, 4, 10**6)] == [1, 1, 8, 64, 300, 300]
    assert isinstance(backoff.delay(2), int)


def test_jitter_stays_within_a_quarter():
    delays = list(islice(Backoff(1, 4).delays(), 50))
    assert 0.75 <= delays[0] <= 1.25
    assert all(3 <= delay <= 5 for delay in delays[2:])
    assert len(set(delays)) > 3


async def test_each_retry_is_reported_with_its_count():
    seen = []
    attempt = failing(PieceworkError("a"), PieceworkError("b"))
    result = await retry(
        attempt, backoff=INSTANT, attempts=3, on_retry=lambda e, n: seen.append((str(e), n))
    )
    assert (result, seen) == ("done", [("a", 1), ("b", 2)])


@pytest.mark.parametrize(
    ("limit", "raised"),
    [
        ({"attempts": 2}, "second"),
        ({"timeout": 0}, "first"),
        ({"when": lambda error: not isinstance(error, InvalidInput)}, "second"),
    ],
)
async def test_the_error_that_ends_the_retries_is_raised(limit, raised):
    attempt = failing(PieceworkError("first"), InvalidInput("second"))
    with pytest.raises(PieceworkError, match=raised):
        await retry(attempt, backoff=INSTANT, **limit)


async def test_a_bug_is_not_retried():
    with pytest.raises(KeyError, match="bug"):
        await retry(failing(KeyError("bug")))


async def test_no_sleep_outlasts_the_deadline():
    deadline = RetryDeadline(0.01)
    while await deadline.sleep(at_least=3_600):
        pass
    assert not await deadline.sleep()
