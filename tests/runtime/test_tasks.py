"""Clean-up in a task that was cancelled."""

import asyncio

import pytest

from piecework.runtime.tasks import clean_up
from tests.support.waiting import after_a_cancellation


async def never_ending(steps):
    steps.append(f"began with {asyncio.current_task().cancelling()} cancellations")
    try:
        await asyncio.Event().wait()
    finally:
        steps.append("ended")


async def test_clean_up_starts_uncancelled_and_is_given_up_at_its_timeout():
    steps = []
    await after_a_cancellation(clean_up(never_ending(steps), timeout=0))
    assert steps == ["began with 0 cancellations", "ended"]


async def test_a_cancellation_ends_clean_up_but_not_before_it_has_begun():
    steps = []
    asyncio.current_task().cancel()
    with pytest.raises(asyncio.CancelledError):
        await clean_up(never_ending(steps))
    asyncio.current_task().uncancel()
    assert steps == ["began with 0 cancellations", "ended"]


async def test_a_failure_of_clean_up_is_raised():
    async def failing():
        raise TimeoutError("its own")

    with pytest.raises(TimeoutError, match="its own"):
        await clean_up(failing(), timeout=60)
