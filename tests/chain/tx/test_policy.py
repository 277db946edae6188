import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from piecework.chain.errors import RateLimited
from piecework.chain.rpc.retries import retry_delay
from piecework.chain.tx.fee_bump import ChainView, NextAction, Progress, bumped, next_action
from piecework.chain.tx.nonces import free_nonce
from piecework.chain.tx.policy import GasFees, Policy, market_fees
from piecework.chain.tx.rejections import Rejection, classify
from tests.support.clients import CLIENTS

POLICY = Policy(resend_after=5, bump_after=20, bump_after_blocks=3, max_fee_per_gas=1_000)
WORDINGS = {
    Rejection.KNOWN: [
        "already known",
        "AlreadyKnown",
        "ALREADY_EXISTS: already known",
        "Known transaction",
        "transaction already imported",
        "tx already in mempool",
    ],
    Rejection.NONCE_USED: ["nonce too low: next nonce 5, tx nonce 4", "OldNonce", "NONCE_TOO_LOW"],
    Rejection.NO_FUNDS: ["Insufficient funds for gas * price + value", "InsufficientFunds"],
    Rejection.UNDERPRICED: [
        "replacement transaction underpriced",
        "max fee per gas less than block base fee",
        "FeeTooLow",
    ],
    Rejection.BUSY: ["txpool is full", "gapped-nonce tx from delegated accounts", "nonce too high"],
    Rejection.INVALID: ["intrinsic gas too low", "exceeds block gas limit", "invalid sender"],
    Rejection.UNRECOGNISED: ["internal error", "unknown transaction type", ""],
}


@pytest.mark.parametrize("rejection", WORDINGS)
def test_rejections_are_recognised_in_each_clients_wording(rejection):
    assert {classify(message) for message in WORDINGS[rejection]} == {rejection}


@pytest.mark.parametrize("client", CLIENTS)
def test_what_each_client_rejects_with_is_recognised(client):
    meanings = {
        "known": {Rejection.KNOWN, Rejection.NONCE_USED},
        "nonce_low": {Rejection.NONCE_USED},
        "nonce_high": {Rejection.BUSY},
        "replacement": {Rejection.UNDERPRICED, Rejection.NONCE_USED},
        "base_fee": {Rejection.UNDERPRICED},
        "min_tip": {Rejection.MIN_TIP, Rejection.UNDERPRICED},
        "tx_fee_cap": {Rejection.TX_FEE_CAP},
        "funds": {Rejection.NO_FUNDS},
        "intrinsic_gas": {Rejection.INVALID},
    }
    for name in meanings.keys() & CLIENTS[client].errors.keys():
        _, wording = CLIENTS[client].errors[name]
        assert classify(re.sub("{.*?}", "1", wording)) in meanings[name], wording


@settings(derandomize=True)
@given(st.lists(st.integers(0, 1_500), min_size=4, max_size=4))
def test_a_bump_raises_both_fees_by_a_tenth_and_stays_under_the_cap(numbers):
    old, market = market_fees(*numbers[:2], POLICY), market_fees(*numbers[2:], POLICY)
    new = bumped(old, market, POLICY)
    if new is None:
        assert old.max_fee > 0.85 * POLICY.max_fee_per_gas
    else:
        assert new.tip <= new.max_fee <= POLICY.max_fee_per_gas
        assert all(after > before * 1.1 for before, after in zip(old, new, strict=True))
        assert new.max_fee >= market.max_fee


def test_a_hole_among_the_held_nonces_is_filled_first():
    assert [free_nonce(4, held) for held in ({}, {4, 5}, {4, 6}, {1, 5})] == [4, 6, 5, 4]


def step(*, nonce=7, max_fee=100, base_fee=50, seconds=0, blocks=0, rejection=None):
    progress = Progress(priced_at=0, priced_in_block=10, broadcast_at=0, rejection=rejection)
    chain = ChainView(head=10 + blocks, base_fee=base_fee, nonce=7)
    return next_action(nonce, GasFees(max_fee, 1), progress, chain, seconds, POLICY)


def test_a_transaction_is_offered_again_after_a_while():
    assert (step(seconds=4.9), step(seconds=5)) == (NextAction.WAIT, NextAction.RESEND)


def test_a_bump_needs_both_time_and_blocks_to_have_passed():
    assert step(seconds=20, blocks=3) is NextAction.BUMP
    assert step(seconds=19, blocks=3) is step(seconds=20, blocks=2) is NextAction.RESEND


def test_fees_below_the_base_fee_are_bumped_at_once():
    assert (step(base_fee=100), step(base_fee=101)) == (NextAction.WAIT, NextAction.BUMP)


@pytest.mark.parametrize(
    "case",
    [
        {"nonce": 8},
        {"rejection": Rejection.NO_FUNDS},
        {"rejection": Rejection.BUSY},
        {"max_fee": 900},
    ],
)
def test_fees_are_not_raised_when_that_cannot_help(case):
    assert step(seconds=100, blocks=100, **case) is NextAction.RESEND


def test_a_used_nonce_is_looked_into_and_not_sent_again():
    assert step(nonce=6, seconds=100, blocks=100) is NextAction.FIND_WHO_USED_THE_NONCE


def test_a_rate_limit_is_waited_out_for_longer_each_time_and_for_as_long_as_asked():
    assert [retry_delay(RateLimited(), n) for n in (1, 2, 3, 10_000)] == [0.25, 0.5, 1, 30]
    assert retry_delay(RateLimited(retry_after=7), 1) == 7
