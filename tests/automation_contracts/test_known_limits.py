"""What the contracts allow, though one might expect them not to. The docs say so too."""

from tests.automation_contracts.world import (
    BY_UPDATE,
    EVICTION_REWARD,
    EXECUTED,
    FEE,
    OWNER,
    REWARD,
    call,
    placed,
    read,
    unguarded,
)
from tests.contracts.evm import now
from tests.contracts.market import CAP, ESCROW, GAS_FEE, NEW_KEY, OPERATOR, TREASURY
from tests.contracts.market import FEE as COMPUTE_FEE

BOX_KEY = b"b" * 32


def test_an_owner_can_avoid_the_cancellation_fee_by_stopping_its_own_job(world):
    job = world.create()
    world.update(job, stop_when="now > 0")
    world.registry.stop(job, *world.current(job), b"", sender=OWNER)
    assert (world.spent(), world.owed(OWNER)) == (FEE, EVICTION_REWARD)


def test_whoever_can_make_an_updates_read_fail_can_end_an_unguarded_job_even_under_retry(world):
    variables = {
        "next": read(world.counter, "increment()(uint256)", simulate=True),
        "seen": {"start": 0, "on_success": "next"},
    }
    calls = [call(placed("00"), "f()")]
    terms = world.terms(runs=9, every="1s", on_failure="retry", vars=variables, calls=calls)
    job = world.create(unguarded(terms))
    world.counter.setBroken(True)
    world.run(job)
    assert world.ending() == (EXECUTED, BY_UPDATE)
    assert world.registry.logged("Ended")[0]["refund"] == 8 * REWARD


def test_an_order_signs_its_escrow_and_not_how_the_fees_divide_it(world):
    market = world.market
    line = market.post_line()
    market.set_fees(0, GAS_FEE + COMPUTE_FEE)
    market.jobs.post(*line)
    market.fail(market.claim(line.job_id))
    assert market.token.balanceOf(TREASURY) == ESCROW - CAP


def test_a_box_key_outlives_its_operator_and_follows_it_to_a_new_provider(world):
    providers = world.market.providers
    identity = (BOX_KEY, b"", now())
    signed = (*identity, OPERATOR.sign(world.market.providers_domain, "SetIdentity", *identity))
    providers.setIdentity(*signed)
    providers.setOperator(1, NEW_KEY.address)
    assert providers.boxKeyOf(1) == BOX_KEY

    again = providers.register(OPERATOR.address, 1, True, 500)
    providers.setIdentity(*signed)
    assert providers.boxKeyOf(again) == BOX_KEY
