"""The automation contracts beside a market, with targets to call and jobs from the compiler."""

from collections import namedtuple
from dataclasses import replace

import boa

from piecework.chain.tx.transactions import created_address
from piecework.conditions import Facts, build_job, compile_job, decode
from piecework.conditions.encoding.encoder import encode
from tests.contracts.evm import Contract, artifact, now, warp
from tests.contracts.market import ALICE, BOB, CURATION, FUNDS, TREASURY, Market, deploy
from tests.contracts.signing import Key
from tests.support.contracts import compiled

OWNER, OTHER = ALICE.address, BOB.address
KEEPER, RIVAL, PAYEE = (Key(name).address for name in ("keeper", "rival keeper", "payee"))

DAY = 86_400
REWARD, EVICTION_REWARD = 50_000, 5_000
# Creation, maintenance and protocol fees of the default job.
FEE = 10_000 + 10_000 + 1_000
DEFAULT_SALT, SALT = bytes(32), b"s" * 32

PENDING, EXECUTED, FAILED, CANCELLED, EVICTED = range(1, 6)
BY_RUNS, BY_UNTIL, BY_FAILURES, BY_UPDATE, BY_OWNER, BY_STOP, BY_EVICTION = range(1, 8)

Terms = namedtuple("Terms", "definition metadata duration budget funds computeJobs maxFee")
Row = namedtuple(
    "Row",
    "status ended owner account revision definitionHash createdAt expiresAt budget runs failures "
    "lastRunAt evictionReward feeVersion",
)
Fees = namedtuple(
    "Fees",
    "creationMin creationMax queueLow queueHigh maintenanceMin maintenanceMax daysLow daysHigh "
    "protocolBps protocolMin cancellationBps evictionReward minReward maxDuration",
)


def call(target, function, *args, **more):
    return {"to": getattr(target, "address", target), "function": function, "args": [*args], **more}


def raw(target, data=b"", **more):
    return {"to": getattr(target, "address", target), "data": "0x" + data.hex(), **more}


def read(target, function, *args, **more):
    address = getattr(target, "address", target)
    return {"read": address, "function": function, "args": [*args], **more}


def helper(name, *args):
    return Contract.deploy(compiled(name), *args, sender=CURATION)


def placed(code):
    address = str(boa.env.generate_address()).lower()
    boa.env.set_code(address, bytes.fromhex(code))
    return address


def next_block(seconds=1):
    boa.env.evm.patch.block_number += 1
    warp(now() + seconds)


def packed(*lines):
    return b"".join(len(line).to_bytes(2) + line for line in lines)


def patched(definition, offset, data):
    return definition[:offset] + data + definition[offset + len(data) :]


def pointer(definition, offset):
    return int.from_bytes(definition[offset : offset + 2])


def unguarded(terms):
    """The terms without the compiler's guard, as 0.2.0 made them."""
    return terms._replace(definition=encode(replace(decode(terms.definition), guarded=False)))


def repointed(terms, offset, part):
    """The terms with `part` added to their definition, and the pointer at `offset` aimed at it."""
    definition = patched(terms.definition, offset, len(terms.definition).to_bytes(2))
    return terms._replace(definition=definition + part)


def wired(token, jobs):
    deployer = str(boa.env.generate_address()).lower()
    address = created_address(deployer, 2)

    def create(name, *args):
        return Contract.deploy(artifact(name), *args, sender=deployer)

    interpreter = create("AutomationInterpreter", address)
    account = create("AutomationAccount", address, interpreter.address)
    wiring = (interpreter.address, account.address, token, jobs, CURATION, TREASURY)
    return interpreter, create("AutomationRegistry", *wiring)


class World:
    def __init__(self):
        self.market = Market()
        self.token, self.second_token = self.market.token, deploy("DevToken")
        self.second_token.sender = CURATION
        self.second_token.mint(OWNER, FUNDS)
        self.interpreter, self.registry = wired(self.token.address, self.market.jobs.address)
        self.registry.sender = KEEPER
        self.counter, self.hostile = helper("Counter"), helper("Hostile")
        self.feed = helper("PriceFeed", 2_000)
        self.price = read(self.feed, "latestAnswer()(int256)")
        self.count = read(self.counter, "count()(uint256)")
        self.increment = call(self.counter, "increment()(uint256)")
        # By job and revision. Undone tests reuse ids, and overwrite what they left here.
        self.definitions = {}
        for owner in (OWNER, OTHER):
            self.token.approve(self.registry.address, 2**255, sender=owner)
            boa.env.set_balance(owner, 10**20)

    def terms(self, facts=None, **job):
        if not {"executions", "upkeep", "resolver"} & set(job):
            job.setdefault("calls", [self.increment])
        known = Facts(
            now=now(),
            decimals=6,
            token_decimals={fund["token"]: 6 for fund in job.get("fund", ())},
            usdc=self.token.address,
            job_registry=self.market.jobs.address,
            **(facts or {}),
        )
        # Under `fail` a failed run logs its reason. None gives the compiler's default.
        usual = {"duration": "1d", "reward": "0.05", "on_failure": "fail"}
        built = compile_job(build_job(usual | job), known)
        funds = list(built.funds)
        return Terms(
            built.definition, built.metadata, built.duration, built.budget, funds, [], FUNDS
        )

    def create(self, terms=None, *, owner=OWNER, salt=None, value=0, **job):
        terms = terms or self.terms(**job)
        if salt is None:
            own = terms.funds or value
            salt = (self.registry.jobCount() + 1).to_bytes(32) if own else DEFAULT_SALT
        data = self.registry.calldata("create", terms, salt)
        self.registry._finish(boa.env.execute_code(self.registry.address, owner, None, value, data))
        job_id = self.registry.logged("Created")[0]["id"]
        self.definitions[job_id, 1] = terms.definition
        return job_id

    def update(self, job_id, terms=None, *, sender=OWNER, extend=0, **job):
        revision, previous = self.current(job_id)
        terms = (terms or self.terms(**job))._replace(duration=extend)
        self.registry.update(job_id, previous, terms, sender=sender)
        self.definitions[job_id, revision + 1] = terms.definition

    def current(self, job_id):
        revision = self.row(job_id).revision
        return revision, self.definitions[job_id, revision]

    def line(self, job_id, due=0, inputs=b""):
        return self.registry.calldata("execute", job_id, *self.current(job_id), due, inputs)

    def execute(self, job_id, due=0, inputs=b"", **options):
        return self.registry.execute(job_id, *self.current(job_id), due, inputs, **options)

    def run(self, job_id, *args, **options):
        """Execute in a new block, a second later."""
        next_block()
        return self.execute(job_id, *args, **options)

    def stop(self, job_id, inputs=b""):
        self.registry.stop(job_id, *self.current(job_id), inputs)

    def ending(self):
        """The status and the cause that the last transaction logged, if it ended a job."""
        return next(((e["status"], e["cause"]) for e in self.registry.logged("Ended")), None)

    def failure(self):
        [failed] = self.registry.logged("RunFailed")
        return failed["index"], self.account_at(self.registry.address).reason(failed["reason"])

    def row(self, job_id):
        return Row(*self._view("getJob", job_id))

    def variables(self, job_id, count=1):
        return list(self._view("variablesOf", job_id)[:count])

    def owed(self, address):
        return self._view("balanceOf", address)

    def spent(self, owner=OWNER):
        return FUNDS - self.token.balanceOf(owner)

    def account_at(self, address):
        errors = [entry for entry in self.registry.abi if entry["type"] == "error"]
        return Contract(artifact("AutomationAccount")["abi"] + errors, address, OWNER)

    def set_fees(self, **changes):
        fees = Fees(*self.registry.feesAt(self.registry.feeVersion()))._replace(**changes)
        self.registry.setFees(fees, sender=CURATION)

    def names(self, refusals):
        return [self.registry.reason(each) if any(each) else None for each in refusals]

    def _view(self, name, *args):
        """Without replacing the logs of the last transaction."""
        logs = self.registry.logs
        answer = self.registry[name](*args)
        self.registry.logs = logs
        return answer
