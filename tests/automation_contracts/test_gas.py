"""The promised gas of an automation, from real transactions on anvil."""

from bench.automation_gas import open_meter


async def test_creating_running_alone_and_running_in_a_batch_keep_their_bounds(chain):
    async with open_meter(chain.deployment) as meter:
        assert await meter.creation(new_owner=True) <= 200_000
        assert await meter.overhead(1) <= 75_000
        assert await meter.overhead(1, recurring=True) <= 75_000
        assert await meter.overhead(10) <= 45_000
