"""Random histories of a market, held against properties that repeat none of its arithmetic.

The machine learns each escrow by watching money leave the client, and each job's state from the
logs alone. It never computes a price.
"""

import contextlib
from collections import Counter

import boa
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.contracts.evm import Reverted, now, warp
from tests.contracts.market import (
    ALICE,
    BOB,
    CANCELLED,
    CLAIMED,
    FUNDS,
    NEW_KEY,
    OPEN,
    OPERATOR,
    RIVAL,
    SETTLED,
    SLA,
    TREASURY,
)

ACCOUNTS = [TREASURY, *(key.address for key in (ALICE, BOB, OPERATOR, RIVAL, NEW_KEY))]
FROZEN = "Blacklistable: account is blacklisted"

ORDERS = st.lists(
    st.fixed_dictionaries(
        {
            "owner": st.sampled_from([ALICE, BOB]),
            "kind": st.sampled_from(["LocatedOrder", "PrepaidOrder", "Order"]),
            "rateIn": st.integers(0, 10**9),
            "rateOut": st.integers(0, 10**9),
            "unitsOut": st.integers(0, 1000),
        }
    ),
    min_size=1,
    max_size=3,
)
PICKS = st.lists(st.integers(0, 20), min_size=1, max_size=3)


class MarketMachine(RuleBasedStateMachine):
    def __init__(self, market):
        super().__init__()
        self.market = market
        self.undo = contextlib.ExitStack()
        self.undo.enter_context(boa.env.anchor())
        self.keys, self.spare_key = {1: OPERATOR, 2: RIVAL}, NEW_KEY
        self.owners, self.status, self.claimants, self.ended = {}, {}, {}, {}
        self.escrows = Counter()

    def teardown(self):
        try:
            self.everyone_can_leave()
        finally:
            self.undo.close()

    # Jobs

    @initialize(orders=ORDERS, frozen=st.sets(st.sampled_from(ACCOUNTS), max_size=2))
    def start(self, orders, frozen):
        self.market.deposit(ALICE.address, FUNDS // 2)
        self.post_and_claim(orders, 1)
        for account in sorted(frozen):
            self.freeze_or_thaw(account)

    @rule(orders=ORDERS)
    def post(self, orders):
        self.post_all(orders)

    @rule(orders=ORDERS, provider_id=st.sampled_from([1, 2]))
    def post_and_claim(self, orders, provider_id):
        self.claim_each(self.post_all(orders), provider_id)

    @rule(picks=PICKS, provider_id=st.sampled_from([1, 2]))
    def claim(self, picks, provider_id):
        self.claim_each(self.pick(picks, OPEN), provider_id)

    @rule(picks=PICKS, units=st.integers(0, 1200))
    def settle(self, picks, units):
        job_ids = self.pick(picks, CLAIMED)
        lines = [self.market.settle_line(each, self.key_for(each), units=units) for each in job_ids]
        self.send("settleMany", lines)

    @rule(picks=PICKS)
    def fail(self, picks):
        job_ids = self.pick(picks, CLAIMED)
        self.send(
            "failMany", [self.market.line("Fail", each, self.key_for(each)) for each in job_ids]
        )

    @rule(picks=PICKS, wait=st.sampled_from([0, SLA + 1]))
    def reclaim(self, picks, wait):
        warp(now() + wait)
        self.send("reclaimMany", self.pick(picks, CLAIMED))

    @rule(picks=PICKS)
    def cancel(self, picks):
        job_ids = self.pick(picks, OPEN)
        self.send(
            "cancelMany", [self.market.line("Cancel", each, self.owners[each]) for each in job_ids]
        )

    # The world around them

    @rule(seconds=st.sampled_from([300, 301, 900, 901, SLA]))
    def wait(self, seconds):
        warp(now() + seconds)

    @rule(fee_bps=st.integers(0, 1000), gas_fee=st.integers(0, 10**6))
    def change_fees(self, fee_bps, gas_fee):
        self.market.set_fees(fee_bps, gas_fee)

    @rule(provider_id=st.sampled_from([1, 2]))
    def rotate_key(self, provider_id):
        self.keys[provider_id], self.spare_key = self.spare_key, self.keys[provider_id]
        self.market.providers.setOperator(provider_id, self.keys[provider_id].address)

    @rule(account=st.sampled_from(ACCOUNTS))
    def freeze_or_thaw(self, account):
        token = self.market.token
        token["unBlacklist" if token.isBlacklisted(account) else "blacklist"](account)

    @rule(account=st.sampled_from(ACCOUNTS), percent=st.integers(0, 100), inward=st.booleans())
    def move_balance(self, account, percent, inward):
        market = self.market
        try:
            if inward:
                market.deposit(account, market.token.balanceOf(account) * percent // 100)
            else:
                amount = market.jobs.balanceOf(account) * percent // 100
                market.jobs.withdraw(account, amount, sender=account)
        except Reverted as reverted:
            assert (reverted.reason, market.token.isBlacklisted(account)) == (FROZEN, True)  # noqa: PT017

    # Properties

    @invariant()
    def the_registry_holds_exactly_the_claimed_escrows_and_the_balances(self):
        escrows = sum(self.escrows[job_id] for job_id in self.in_state(CLAIMED))
        balances = sum(map(self.market.jobs.balanceOf, ACCOUNTS))
        assert self.market.token.balanceOf(self.market.jobs.address) == escrows + balances

    @invariant()
    def active_jobs_counts_a_providers_claimed_jobs(self):
        held = Counter(self.claimants[job_id] for job_id in self.in_state(CLAIMED))
        assert [self.market.jobs.activeJobs(each) for each in (1, 2)] == [held[1], held[2]]

    def everyone_can_leave(self):
        """From any state, anyone can end every job, and then all money can be taken out."""
        market = self.market
        warp(now() + SLA + 1)
        self.send("reclaimMany", self.in_state(CLAIMED))
        for account in ACCOUNTS:
            market.token.unBlacklist(account)
            market.jobs.withdraw(account, market.jobs.balanceOf(account), sender=account)
        assert sum(map(market.token.balanceOf, ACCOUNTS)) == 2 * FUNDS

        for job_id in self.in_state(OPEN):
            assert market.status(job_id) == (CANCELLED, 5)
        for job_id, as_it_ended in self.ended.items():
            assert market.job(job_id) == as_it_ended

    # Bookkeeping

    def post_all(self, orders):
        lines = [self.market.post_line(**order) for order in orders]
        assert not any(map(any, self.market.post_many(lines)))
        self.read_logs()
        return [line.job_id for line in lines]

    def claim_each(self, job_ids, provider_id):
        for job_id in job_ids:
            owner = self.owners[job_id].address
            before = self.worth(owner)
            self.send("claimMany", [self.market.line("Claim", job_id, self.keys[provider_id])])
            self.escrows[job_id] += before - self.worth(owner)

    def send(self, form, lines):
        self.market.batch(form, lines)
        self.read_logs()

    def read_logs(self):
        for name, args in list(self.market.jobs.logs):
            job_id = args.get("jobId")
            if name == "Posted":
                self.owners[job_id] = ALICE if args["owner"] == ALICE.address else BOB
                self.status[job_id] = (OPEN, 0)
            elif name == "Claimed":
                assert self.status[job_id] == (OPEN, 0)
                self.status[job_id], self.claimants[job_id] = (CLAIMED, 0), args["provider"]
            elif name in ("Settled", "Ended"):
                cause = args.get("cause", 1)
                assert self.status[job_id] == (OPEN if cause == 2 else CLAIMED, 0)
                self.status[job_id] = (SETTLED if cause == 1 else CANCELLED, cause)
                job = self.ended[job_id] = self.market.job(job_id)
                assert (job.state, job.endedBecause) == self.status[job_id]

    def worth(self, account):
        return self.market.token.balanceOf(account) + self.market.jobs.balanceOf(account)

    def in_state(self, state):
        return [job_id for job_id, status in self.status.items() if status[0] == state]

    def pick(self, picks, state):
        """Jobs that are mostly in `state`, with repeats and some that are in another."""
        pool = self.in_state(state) * 2 + list(self.status)
        return [pool[pick % len(pool)] for pick in picks]

    def key_for(self, job_id):
        return self.keys[self.claimants.get(job_id, 1)]


def test_no_history_breaks_the_invariants(market):
    run_state_machine_as_test(
        lambda: MarketMachine(market),
        settings=settings(
            max_examples=30,
            stateful_step_count=25,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
