import asyncio

import pytest

from piecework.runtime.coalesce import Coalescer
from tests.support.waiting import eventually


class Carrier:
    """Doubles each item, once it is let through."""

    def __init__(self, *, held=False):
        self.loads = []
        self.gate = asyncio.Event()
        if not held:
            self.gate.set()

    async def __call__(self, items):
        self.loads.append(items)
        await self.gate.wait()
        return [2 * item for item in items]


async def test_concurrent_calls_travel_together_and_each_gets_its_own_reply():
    carrier = Carrier()
    double = Coalescer(carrier, concurrency=4, max_items=3)
    assert await asyncio.gather(*map(double, range(7))) == [0, 2, 4, 6, 8, 10, 12]
    assert carrier.loads == [[0, 1, 2], [3, 4, 5], [6]]


async def test_a_load_keeps_within_its_size_and_an_oversized_item_goes_alone():
    carrier = Carrier()
    double = Coalescer(carrier, concurrency=1, max_items=9, max_size=10)
    await asyncio.gather(*(double(size, size) for size in (4, 6, 1, 11, 5, 6)))
    assert carrier.loads == [[4, 6], [1], [11], [5], [6]]


async def test_a_call_goes_at_once_below_the_concurrency_limit_and_queues_at_it():
    carrier = Carrier(held=True)
    double = Coalescer(carrier, concurrency=2, max_items=9)
    calls = []
    for item in range(5):
        calls.append(asyncio.create_task(double(item)))
        await asyncio.wait(calls, timeout=0.001)
    assert carrier.loads == [[0], [1]]

    carrier.gate.set()
    await asyncio.gather(*calls)
    assert carrier.loads == [[0], [1], [2, 3, 4]]


async def test_a_cancelled_call_is_not_sent_and_does_not_harm_its_neighbours():
    carrier = Carrier(held=True)
    double = Coalescer(carrier, concurrency=1, max_items=2)
    sent, neighbour, queued, last = (asyncio.create_task(double(n)) for n in range(4))
    await eventually(lambda: carrier.loads)
    sent.cancel()
    queued.cancel()
    carrier.gate.set()

    assert await asyncio.gather(neighbour, last) == [2, 6]
    assert carrier.loads == [[0, 1], [3]]


async def test_a_failed_load_fails_its_own_callers_alone():
    async def invert(items):
        return [1 / item for item in items]

    call = Coalescer(invert, concurrency=1, max_items=2)
    outcomes = await asyncio.gather(call(0), call(1), call(2), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [ZeroDivisionError, ZeroDivisionError, float]


async def test_closing_leaves_no_caller_waiting():
    carrier = Carrier(held=True)
    double = Coalescer(carrier, concurrency=1, max_items=1)
    calls = [asyncio.create_task(double(n)) for n in range(2)]
    await eventually(lambda: carrier.loads)
    await double.close()
    for call in calls:
        with pytest.raises(asyncio.CancelledError):
            await call
