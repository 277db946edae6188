"""A channel's arithmetic, when it is claimed, and how its file keeps responses."""

import time
from contextlib import closing

import pytest

from piecework.protocol.channels.messages import RESPONSE_RETENTION_SECS, Voucher
from piecework.protocol.channels.signing import ChannelConfig
from piecework.worker.channels.account import UNFUNDED, ChannelAccount, SignedRefund
from piecework.worker.channels.policy import IDLE_SECS, OWING_SECS, Due, what_is_due, worth_claiming
from piecework.worker.channels.store import ChannelStore

PARTIES = ("payer", "payer_authorizer", "receiver", "receiver_authorizer", "token")
CONFIG = ChannelConfig(
    **dict.fromkeys(PARTIES, "0x" + "11" * 20), withdraw_delay=3_600, salt="0x" + "00" * 32
)


def account_of(charged=0, **state):
    voucher = Voucher(ceiling=2**128 - 1, signature=bytes(65))
    account = ChannelAccount("0x01", CONFIG, 100, active_at=0, charged=charged, voucher=voucher)
    state = UNFUNDED._replace(**{"balance": 10**7} | state)
    account.observe(state, state)
    return account


def test_a_lost_record_resumes_at_exactly_what_was_claimed():
    assert [account_of(total_claimed=each).total for each in range(400)] == list(range(400))


def test_a_signed_refund_counts_as_gone_until_its_nonce_is_confirmed_as_used():
    account = account_of()
    account.refund, before = SignedRefund(nonce=0, keeps=500), account.latest
    assert account.spendable(0) == 500

    funded_again = before._replace(refund_nonce=1)
    account.observe(funded_again, before)
    assert account.spendable(7) == 507
    account.observe(funded_again, funded_again)
    assert (account.spendable(0), account.refund) == (10**7, None)


def test_a_channel_closes_only_after_a_whole_day_with_no_call():
    account = account_of(1_000)
    assert what_is_due(account, IDLE_SECS - 1, None) is Due.NOTHING
    assert what_is_due(account, IDLE_SECS, None) is Due.CLOSE
    account.in_flight = 1
    assert what_is_due(account, IDLE_SECS, None) is Due.NOTHING


def test_a_voucher_outlasts_an_endpoint_that_does_not_show_its_deposit():
    account = account_of(1_000, balance=0)
    assert what_is_due(account, OWING_SECS - 1, None) is Due.NOTHING
    assert what_is_due(account, OWING_SECS, None) is Due.FORGET


@pytest.mark.parametrize(
    ("charges", "rows"),
    [([2_999_999], 0), ([3_000_000], 1), ([3_000_000, 749_999], 1), ([1_875_000] * 2, 2)],
)
def test_a_batch_and_each_of_its_rows_pay_for_their_gas(charges, rows):
    assert len(worth_claiming(map(account_of, charges), gas_fee=30_000)) == rows


def test_a_requested_close_is_refunded_as_soon_as_it_is_claimed():
    closing = {"closable_at": 3_600}
    assert what_is_due(account_of(1_000, **closing), 0, None) is Due.CLAIM
    claimed = closing | {"total_claimed": 1_010}
    assert what_is_due(account_of(1_000, **claimed), 0, 3_600) is Due.CLOSE
    assert what_is_due(account_of(1_000, **claimed, balance=1_010), 0, 3_600) is Due.NOTHING


@pytest.mark.parametrize("leaving", [{"withdraw_amount": 1}, {"closable_at": 1}])
def test_a_batch_does_not_use_up_the_claims_that_an_exit_needs(leaving):
    account = account_of(3_000_000)
    assert worth_claiming([account], gas_fee=30_000) == [account]
    account.latest = account.latest._replace(**leaving)
    assert worth_claiming([account], gas_fee=30_000) == []


async def test_an_account_is_read_back_whole(tmp_path):
    account = account_of(2**100)
    account.refund, account.gross, account.is_stock = SignedRefund(0, 2**127), 5, True
    with closing(ChannelStore(tmp_path / "channels.db")) as store:
        await store.save(account).wait()
        await store.sync()
    with closing(ChannelStore(tmp_path / "channels.db")) as store:
        saved = store.accounts[account.id]
    saved.observe(account.latest, account.confirmed)
    assert vars(saved) == vars(account)


async def test_responses_are_kept_for_the_stated_time_unless_the_file_is_full(tmp_path):
    for max_bytes, age, is_kept in [(2**30, -5, True), (2**30, 5, False), (2**16, -5, False)]:
        with closing(ChannelStore(tmp_path / "channels.db", max_bytes)) as store:
            store.keep_response(b"key", bytes(2**17))
            await store.save(account_of()).wait()
            await store.prune(time.time() + RESPONSE_RETENTION_SECS + age)
            assert (store.find_response(b"key") is not None) == is_kept
