"""Random histories of the registry, held against books that are kept from its logs alone."""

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

from tests.automation_contracts.world import (
    DAY,
    KEEPER,
    OTHER,
    OWNER,
    PAYEE,
    PENDING,
    RIVAL,
    call,
    next_block,
    packed,
)
from tests.contracts.evm import Reverted
from tests.contracts.market import FUNDS, TREASURY

PAYEES = [OWNER, OTHER, KEEPER, RIVAL, TREASURY]
KINDS = st.integers(0, 6)
PICKS = st.integers(0, 20)


def kinds_of_job(world):
    counting = {"n": {"start": 0, "on_success": "n + 1", "on_error": "n - 1"}}
    fund = [{"token": world.token.address, "amount": 1}]
    pay = call(world.token, "transfer(address,uint256)", PAYEE, 400_000)
    return [
        world.terms(),
        world.terms(runs=3, every="1s", max_failures=2, duration="3d"),
        world.terms(runs="unlimited", budget="0.12", every="1h", stop_when="runs > 0"),
        world.terms(runs=5, every="1s", vars=counting, until="n == 2", reward="0.07"),
        world.terms(runs=4, every="1s", fund=fund, calls=[pay], duration="3d"),
        world.terms(on_failure="retry", reward={"min": "0.06", "max": "0.3", "at_basefee": 10**12}),
        world.terms(when="now == 0", stop_when="now > 0", duration="30d"),
    ]


class Books:
    """What the logs say."""

    def __init__(self):
        self.jobs, self.owed = {}, Counter()

    def enter(self, name, event):
        job = self.jobs.get(event.get("id"))
        if name in ("Defined", "Ran", "Ended"):
            assert job is not None
            assert job["status"] == PENDING
        if name == "Created":
            assert event["id"] == len(self.jobs) + 1
            self.jobs[event["id"]] = {
                "status": PENDING,
                "runs": 0,
                "held": event["evictionReward"],
                "owner": event["owner"],
            }
            self.owed[TREASURY] -= event["evictionReward"]
        elif name == "Defined":
            job["budget"] = event["budget"]
            self.owed[TREASURY] += event["fee"]
        elif name == "Ran":
            assert event["run"] == job["runs"] + 1
            job.update(runs=event["run"], budget=job["budget"] - event["reward"])
            self.owed[event["keeper"]] += event["reward"]
        elif name == "Ended":
            assert event["refund"] + event["fee"] == job["budget"]
            self.owed[TREASURY] += event["fee"] + job["held"]
            job.update(status=event["status"], budget=0, held=0)
        elif name == "EvictionRewarded":
            self.owed.update({event["keeper"]: event["reward"], TREASURY: -event["reward"]})
        elif name == "PayoutHeld":
            self.owed[event["payee"]] += event["amount"]
        elif name == "Withdrawn":
            self.owed[event["owner"]] -= event["amount"]


class RegistryMachine(RuleBasedStateMachine):
    def __init__(self, world, kinds, seen):
        super().__init__()
        self.world, self.registry, self.kinds, self.seen = world, world.registry, kinds, seen
        self.books = Books()
        self.undo = contextlib.ExitStack()
        self.undo.enter_context(boa.env.anchor())

    def send(self, function, *args, **options):
        try:
            function(*args, **options)
        except Reverted as refusal:
            # A refusal has a reason. No data at all would be an overflow or a failed assertion.
            assert refusal.reason  # noqa: PT017
            return
        for name, event in self.registry.logs:
            self.books.enter(name, event)
            self.seen.add((name, event.get("cause")))

    def pick(self, pick):
        pending = [id_ for id_, job in self.books.jobs.items() if job["status"] == PENDING]
        pool = pending * 3 + list(self.books.jobs)
        return pool[pick % len(pool)]

    @initialize(kinds=st.lists(KINDS, min_size=2, max_size=4))
    def begin(self, kinds):
        for kind in kinds:
            self.create(kind, OWNER)

    @rule(kind=KINDS, owner=st.sampled_from([OWNER, OTHER]))
    def create(self, kind, owner):
        self.send(self.world.create, self.kinds[kind], owner=owner)

    @rule(pick=PICKS, kind=KINDS, extend=st.sampled_from([0, 20 * DAY]))
    def update(self, pick, kind, extend):
        job = self.pick(pick)
        owner = self.books.jobs[job]["owner"]
        self.send(self.world.update, job, self.kinds[kind], extend=extend, sender=owner)

    @rule(pick=PICKS, keeper=st.sampled_from([KEEPER, RIVAL]), broken=st.booleans())
    def execute(self, pick, keeper, broken):
        self.world.counter.setBroken(broken)
        self.send(self.world.run, self.pick(pick), sender=keeper)

    @rule(picks=st.lists(PICKS, min_size=1, max_size=4))
    def execute_many(self, picks):
        next_block()
        self.send(
            self.registry.executeMany, packed(*(self.world.line(self.pick(p)) for p in picks))
        )

    @rule(pick=PICKS, how=st.sampled_from(["delete", "stop", "evict"]))
    def end(self, pick, how):
        job = self.pick(pick)
        if how == "delete":
            self.send(self.registry.deleteJob, job, sender=self.books.jobs[job]["owner"])
        else:
            self.send(self.world.stop if how == "stop" else self.registry.evict, job)

    @rule(payee=st.sampled_from(PAYEES), share=st.sampled_from([1, 2]))
    def withdraw(self, payee, share):
        self.send(self.registry.withdraw, PAYEE, self.books.owed[payee] // share, sender=payee)

    @rule(seconds=st.sampled_from([3_600, DAY]))
    def wait(self, seconds):
        next_block(seconds)

    @rule(frozen=st.booleans())
    def freeze(self, frozen):
        self.world.token["blacklist" if frozen else "unBlacklist"](OWNER)

    @rule(eviction=st.sampled_from([0, 10_000]), bps=st.sampled_from([0, 333, 1_000]))
    def change_fees(self, eviction, bps):
        self.world.set_fees(evictionReward=eviction, cancellationBps=bps, protocolBps=bps)

    @invariant()
    def the_balance_is_exactly_what_is_unspent_held_and_owed(self):
        escrowed = sum(job["budget"] + job["held"] for job in self.books.jobs.values())
        balance = self.world.token.balanceOf(self.registry.address)
        assert balance == escrowed + self.books.owed.total()

    def teardown(self):
        with self.undo:
            self.the_logs_tell_the_whole_state()
            self.everything_can_be_ended_and_withdrawn()

    def the_logs_tell_the_whole_state(self):
        assert [self.world.owed(payee) for payee in PAYEES] == [self.books.owed[p] for p in PAYEES]
        for job_id, job in self.books.jobs.items():
            row = self.world.row(job_id)
            stored = (
                row.status if row.ended else PENDING,
                row.runs,
                row.budget,
                row.evictionReward,
            )
            assert stored == (job["status"], job["runs"], job["budget"], job["held"])

    def everything_can_be_ended_and_withdrawn(self):
        next_block(4_000 * DAY)
        for job_id in self.books.jobs:
            self.send(self.registry.evict, job_id)
        assert self.registry.queueLength() == 0
        for payee in PAYEES:
            self.registry.withdraw(PAYEE, self.books.owed[payee], sender=payee)

        accounts = {self.world.row(job_id).account for job_id in self.books.jobs}
        assert sum(map(self.world.token.balanceOf, {OWNER, OTHER, PAYEE, *accounts})) == 2 * FUNDS


def test_no_history_breaks_the_invariants(world):
    kinds, seen = kinds_of_job(world), set()
    run_state_machine_as_test(
        lambda: RegistryMachine(world, kinds, seen),
        settings=settings(
            max_examples=20,
            stateful_step_count=25,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert {name for name, _ in seen} >= {"Ran", "RunFailed", "Ended", "Withdrawn"}
