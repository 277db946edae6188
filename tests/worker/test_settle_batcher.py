"""When a result is held for others, and when it is not."""

import asyncio

import pytest

from piecework.worker.jobs import settle_batcher
from piecework.worker.jobs.settle_batcher import BUSY_JOBS, SettleBatcher


@pytest.fixture(autouse=True)
def _no_hurry(monkeypatch):
    monkeypatch.setattr(settle_batcher, "LULL_SECS", 3600)
    monkeypatch.setattr(settle_batcher, "LONGEST_SECS", 3600)


def batcher_with(count):
    jobs = SettleBatcher()
    for n in range(count):
        jobs.expect(str(n))
    return jobs


async def joined(jobs, n, *, full):
    """The task, once it has had its chance to end."""
    task = asyncio.create_task(jobs.join(str(n), slots_are_full=full))
    for _ in range(2):
        await asyncio.sleep(0)
    return task


@pytest.mark.parametrize(("count", "full"), [(1, True), (1, False), (BUSY_JOBS - 1, False)])
async def test_nothing_is_held_without_load(count, full):
    assert (await joined(batcher_with(count), 0, full=full)).done()


@pytest.mark.parametrize(("count", "full"), [(3, True), (BUSY_JOBS, False)])
async def test_under_load_results_wait_until_no_more_are_coming(count, full):
    jobs = batcher_with(count)
    held = [await joined(jobs, n, full=full) for n in range(count - 1)]
    assert not any(task.done() for task in held)
    jobs.forget(str(count - 1))
    await asyncio.gather(*held)


async def test_a_whole_batch_leaves_at_once():
    jobs = batcher_with(100)
    held = [await joined(jobs, n, full=True) for n in range(63)]
    assert not any(task.done() for task in held)
    await asyncio.gather(*held, await joined(jobs, 63, full=True))


@pytest.mark.parametrize("limit", ["LULL_SECS", "LONGEST_SECS"])
async def test_a_slow_job_holds_the_others_for_a_bounded_time(limit, monkeypatch):
    monkeypatch.setattr(settle_batcher, limit, 0.01)
    async with asyncio.timeout(60):
        await batcher_with(2).join("0", slots_are_full=True)
