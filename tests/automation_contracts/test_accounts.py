"""Whose account it is, what goes into it, and how it all comes back."""

from types import SimpleNamespace

import boa
import eth_abi
import pytest
from eth_utils import keccak

from piecework.conditions import SealedOrder
from piecework.protocol.jobs import Order
from tests.automation_contracts.world import (
    BY_RUNS,
    DAY,
    DEFAULT_SALT,
    EXECUTED,
    FEE,
    OTHER,
    OWNER,
    PAYEE,
    REWARD,
    SALT,
    call,
    patched,
    placed,
    raw,
)
from tests.contracts.evm import ZERO, now, refused, selector, warp
from tests.contracts.market import FUNDS, job_id_of
from tests.contracts.quirks import FALSE, PAYMENTS, add_quirk


def funded(world, value=7, **job):
    """A job with 5 of each token and some coin in an account of its own."""
    account = world.registry.accountOf(OWNER, SALT)
    world.second_token.approve(account, 5_000_000, sender=OWNER)
    fund = [{"token": token.address, "amount": 5} for token in (world.token, world.second_token)]
    return world.create(fund=fund, salt=SALT, value=value, **job), account


def holdings(world, address):
    tokens = (world.token, world.second_token)
    return *(token.balanceOf(address) for token in tokens), boa.env.get_balance(address)


def test_an_account_is_where_the_reference_says_before_it_exists(world):
    proxy = f"363d3d373d3d3d363d73{world.registry.accountCode()[2:]}5af43d82803e903d91602b57fd5bf3"
    code = "604180600a3d393df3fe" + proxy + OWNER[2:]
    preimage = bytes.fromhex("ff" + world.registry.address[2:]) + SALT + keccak(hexstr=code)
    address = "0x" + keccak(preimage)[12:].hex()
    assert world.registry.accountOf(OWNER, SALT) == address
    world.token.mint(address, 3)

    assert (
        world.registry.openAccount(OWNER, SALT)
        == world.registry.openAccount(OWNER, SALT)
        == address
    )
    account = world.account_at(address)
    answer = account.execute(world.token.address, 0, world.token.calldata("transfer", PAYEE, 3))
    assert (account.owner(), answer, world.token.balanceOf(PAYEE)) == (OWNER, (1).to_bytes(32), 3)
    with refused("always fails"):
        account.execute(world.counter.address, 0, world.counter.calldata("fail"))


def test_an_owner_sends_coin_to_any_address_but_calls_only_code(world):
    account = world.account_at(world.registry.openAccount(OWNER, SALT))
    boa.env.set_balance(account.address, 5)
    with refused("NoCode"):
        account.execute(PAYEE, 2, b"data")
    account.execute(PAYEE, 2, b"")
    assert (boa.env.get_balance(PAYEE), boa.env.get_balance(account.address)) == (2, 3)


def test_an_account_refuses_a_function_that_it_does_not_have(world):
    account = world.registry.openAccount(OWNER, SALT)
    assert not world.run(world.create(calls=[raw(account, b"else")]))


def test_jobs_share_their_owners_default_account_and_never_their_own(world):
    jobs = [
        world.create(),
        world.create(),
        world.create(salt=SALT),
        world.create(salt=SALT, owner=OTHER),
    ]
    first, second, *others = (world.row(job).account for job in jobs)
    assert first == second
    assert len({first, *others}) == 3

    world.run(jobs[2])
    with refused("AccountInUse"):
        world.create(salt=SALT)


def test_funds_need_an_account_of_the_jobs_own(world):
    terms = world.terms()
    for options in (
        {"terms": terms, "value": 1},
        {"terms": terms._replace(funds=[(world.token.address, 0)])},
        {"terms": terms._replace(computeJobs=[SALT])},
    ):
        with refused("NeedsOwnAccount"):
            world.create(salt=DEFAULT_SALT, **options)


def test_a_job_lists_at_most_eight_tokens_and_each_has_code(world):
    terms = world.terms()
    with refused("NoCode"):
        world.create(terms._replace(funds=[(PAYEE, 0)]))
    eight = terms._replace(funds=[(placed("00"), 0) for _ in range(8)])
    job = world.create(eight)
    world.update(job, eight)
    with refused("TooManyTokens"):
        world.update(job, terms._replace(funds=[(world.token.address, 0)]))


def test_a_job_lists_at_most_eight_compute_jobs(world):
    eight = world.terms()._replace(computeJobs=[bytes([n]) * 32 for n in range(8)])
    job = world.create(eight, salt=SALT)
    world.update(job, eight)
    with refused("TooManyTokens"):
        world.update(job, eight._replace(computeJobs=[SALT]))


def test_a_job_is_not_created_without_its_funds(world):
    with refused("ERC20: transfer amount exceeds balance"):
        world.create(world.terms()._replace(funds=[(world.token.address, FUNDS + 1)]))


@pytest.mark.parametrize("answer", PAYMENTS.values(), ids=PAYMENTS)
def test_a_token_that_answers_nothing_or_extra_bytes_funds_a_job_and_is_swept(world, answer):
    add_quirk(SimpleNamespace(token=world.second_token), answer=answer)
    job, account = funded(world)
    assert world.second_token.balanceOf(account) == 5_000_000
    world.run(job)
    assert (world.registry.logged("SweepFailed"), holdings(world, account)) == ([], (0, 0, 0))


def test_a_token_that_answers_false_has_neither_funded_a_job_nor_been_swept(world):
    job, account = funded(world)
    token = world.second_token.address
    add_quirk(SimpleNamespace(token=world.second_token), moves=False, answer=FALSE)
    with refused("TransferFailed"):
        world.update(job, world.terms()._replace(funds=[(token, 1)]))
    world.run(job)
    assert world.registry.logged("SweepFailed") == [{"id": job, "token": token}]
    # The registry refuses such a token first. The account does not count on that.
    with refused("TransferFailed"):
        world.account_at(account).pull(PAYEE, 1, sender=world.registry.address)


def test_the_registry_never_calls_a_token_that_an_owner_chose(world):
    world.second_token.approve(world.registry.address, FUNDS, sender=OWNER)
    with refused("ERC20: transfer amount exceeds allowance"):
        world.create(fund=[{"token": world.second_token.address, "amount": 5}])


@pytest.mark.parametrize("ending", ["executed", "failed", "deleted", "stopped", "evicted"])
def test_everything_returns_to_the_owner_however_the_job_ends(world, ending):
    job, account = funded(world, stop_when="now > 0" if ending == "stopped" else None)
    assert holdings(world, account) == (5_000_000, 5_000_000, 7)

    world.counter.setBroken(ending == "failed")
    if ending == "deleted":
        world.registry.deleteJob(job, sender=OWNER)
    elif ending == "stopped":
        world.stop(job)
    elif ending == "evicted":
        warp(now() + DAY + 1)
        world.registry.evict(job)
    else:
        world.run(job)
    assert holdings(world, account) == (0, 0, 0)
    assert holdings(world, OWNER)[1:] == (FUNDS, 10**20)
    assert world.spent() == world.token.balanceOf(world.registry.address)


def test_a_frozen_token_is_left_for_a_later_sweep(world):
    job, account = funded(world)
    with refused("NotEnded"):
        world.registry.sweep(job)
    world.second_token.blacklist(OWNER)
    world.run(job)
    assert world.registry.logged("SweepFailed") == [
        {"id": job, "token": world.second_token.address}
    ]
    assert holdings(world, account) == (0, 5_000_000, 0)

    world.second_token.unBlacklist(OWNER)
    world.registry.sweep(job)
    assert world.second_token.balanceOf(OWNER) == FUNDS


def test_a_token_that_burns_all_gas_or_an_owner_who_refuses_coin_ends_nothing_less(world):
    job, account = funded(world, sweep=[world.hostile.address])
    boa.env.set_code(OWNER, b"\xfe")
    world.run(job)
    assert [e["token"] for e in world.registry.logged("SweepFailed")] == [
        ZERO,
        world.hostile.address,
    ]
    assert (world.ending(), holdings(world, account)) == ((EXECUTED, BY_RUNS), (0, 0, 7))


@pytest.mark.parametrize(
    ("hook", "types", "args"),
    [
        (
            "onERC721Received",
            ["address", "address", "uint256", "bytes"],
            [ZERO, ZERO, 1, bytes(9_000)],
        ),
        (
            "onERC1155Received",
            ["address", "address", "uint256", "uint256", "bytes"],
            [ZERO, ZERO, 1, 1, b""],
        ),
        (
            "onERC1155BatchReceived",
            ["address", "address", "uint256[]", "uint256[]", "bytes"],
            [ZERO, ZERO, [1], [1], b""],
        ),
    ],
)
def test_an_account_answers_the_receiver_hooks(world, hook, types, args):
    account = world.registry.openAccount(OWNER, SALT)
    expected = selector(f"{hook}({','.join(types)})")
    answer = boa.env.raw_call(account, data=expected + eth_abi.encode(types, args)).output
    assert answer == expected.ljust(32, b"\0")
    supports = world.account_at(account).supportsInterface
    assert [supports(bytes.fromhex(id_)) for id_ in ("4e2312e0", "ffffffff")] == [True, False]


def test_a_job_can_be_paid_coin_with_only_the_stipend_as_weth_does(world):
    # Sends its caller one wei with no gas of its own, and fails if that does.
    wrapper = placed("5f5f5f5f6001335ff1600d57fe5b")
    boa.env.set_balance(wrapper, 1)
    assert world.run(world.create(calls=[call(wrapper, "withdraw()")]))


def computing(world, runs=1):
    market = world.market
    order = market.order()
    sealed = SealedOrder(Order(*order[:-1]), "t" * 59, market.escrow_for(order), 900)
    terms = world.terms(
        {"orders": [sealed]},
        fund=[{"token": world.token.address, "amount": 1}],
        calls=[{"compute": {"model": "model", "input": "text"}}],
        gas=900_000,
    )
    compute_job = job_id_of(world.registry.accountOf(OWNER, SALT), order.c)
    definition = patched(terms.definition, 4, runs.to_bytes(4))
    return world.create(
        terms._replace(definition=definition, computeJobs=[compute_job]), salt=SALT
    ), compute_job


@pytest.mark.parametrize("ending", ["settled", "expired"])
def test_a_compute_jobs_money_stays_until_it_ends_and_then_anyone_returns_it(world, ending):
    (job, compute_job), market = computing(world), world.market
    warp(now() + 5_000)
    assert world.run(job)
    assert world.registry.logged("Swept") == [{"id": job, "waiting": True}]
    assert market.job(compute_job).expiresAt == now() + 900
    with refused("ComputeJobRunning"):
        world.registry.sweep(job)

    if ending == "settled":
        market.claim(compute_job)
        with refused("ComputeJobRunning"):
            world.registry.sweep(job)
        market.settle(compute_job)
    else:
        warp(now() + 901)
    world.registry.sweep(job)
    _, operator, treasury, left = market.wallets()
    assert (left, operator > 0) == (0, ending == "settled")
    assert world.spent() == REWARD + FEE + operator + treasury


@pytest.mark.parametrize(
    ("listed", "swept"),
    [
        ([], False),
        (["unposted"], True),
        (["open", "unposted"], False),
        (["unposted", "open"], False),
    ],
    ids=str,
)
def test_a_prepaid_balance_is_swept_if_compute_jobs_are_listed_and_none_runs(world, listed, swept):
    market, account = world.market, world.registry.accountOf(OWNER, SALT)
    world.token.mint(account, 5)
    market.deposit(account, 5)
    ids = {"open": market.post(), "unposted": SALT}
    world.run(world.create(world.terms()._replace(computeJobs=[*map(ids.get, listed)]), salt=SALT))
    assert market.jobs.balanceOf(account) == (0 if swept else 5)


def test_a_job_that_starts_a_compute_job_cannot_recur(world):
    with refused("ComputeCannotRecur"):
        computing(world, runs=2)


def test_a_job_can_wait_for_a_compute_job(world):
    compute_job = world.market.claimed()
    named = f'job("0x{compute_job.hex()}")'
    job = world.create(when=f"{named}.settled and {named}.completion_tok == 200")
    with refused("ConditionFalse"):
        world.run(job)
    world.market.settle(compute_job)
    assert world.run(job)
