import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from piecework.protocol.errors import InvalidInput
from piecework.protocol.jobs import effective_cap
from piecework.protocol.money import Fees, format_amount, parse_amount, price, refund, settlement

seeded = settings(derandomize=True, max_examples=200, deadline=None)


def test_a_price_rounds_up_and_is_never_zero():
    assert price(0, 0, 0, 0) == 1
    assert price(1_000_000, 2, 0, 0) == 2
    assert price(1_000_000, 2, 1, 1) == 3


def test_the_protocol_fee_rounds_down():
    assert Fees(100, 0).fee_on(199) == 1
    assert Fees(100, 0).fee_on(200) == 2


@seeded
@given(st.integers(1, 2**128 - 1), st.integers(0, 2**128), st.integers(0, 1000), st.integers(0))
def test_every_exit_pays_out_exactly_the_escrow(charge, unused, fee_bps, gas_fee):
    fees, cap = Fees(fee_bps, gas_fee), charge + unused
    for payout in (settlement(cap, charge, fees), refund(cap, fees)):
        assert min(payout.provider, payout.treasury, payout.client) >= 0
        assert payout.provider + payout.treasury + payout.client == fees.escrow_for(cap)


@pytest.mark.parametrize(
    ("atomic", "text"), [(0, "0"), (30_000, "0.03"), (10_000_000, "10"), (1, "0.000001")]
)
def test_amounts_are_written_in_their_shortest_form(atomic, text):
    assert format_amount(atomic, 6) == text


@seeded
@given(st.integers(0, 2**256 - 1), st.integers(0, 18))
def test_an_amount_survives_being_written_and_read(atomic, decimals):
    assert parse_amount(format_amount(atomic, decimals), decimals) == atomic


def test_an_amount_with_too_many_places_is_rejected_not_rounded():
    assert parse_amount("0.000001", 6) == 1
    with pytest.raises(InvalidInput, match="6 decimal places"):
        parse_amount("0.0000001", 6)


@pytest.mark.parametrize(
    "text", ["", "-1", "1.", ".5", "01", "1e3", "1,5", "1\n", "\u0661", "9" * 5000]
)
def test_only_plain_decimals_are_amounts(text):
    with pytest.raises(InvalidInput, match="whole tokens"):
        parse_amount(text, 6)


def test_only_a_ceiling_of_zero_takes_away_the_last_slot():
    assert effective_cap(100, 0, 1) == 1
    assert effective_cap(1000, 50, 0) == 0
    assert effective_cap(500, 64, 1000) == 32
