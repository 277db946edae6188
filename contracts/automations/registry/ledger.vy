# pragma version 0.4.3
"""
@title Ledger
@notice Each job in three slots, of which a run writes one, and the registry's counters in another.
@dev An ended job keeps its terms and its result. The rest is cleared, which earns gas back.
"""

from ...shared import errors
from .. import header
from .. import types


event VariablesSet:
    id: indexed(uint256)
    values: DynArray[uint256, types.MAX_VARIABLES]


PENDING: constant(uint256) = 1
EXECUTED: constant(uint256) = 2
FAILED: constant(uint256) = 3
CANCELLED: constant(uint256) = 4
EVICTED: constant(uint256) = 5

MAX_BUDGET: constant(uint256) = 2**96 - 1
TIME: constant(uint256) = 2**40 - 1
U32: constant(uint256) = 2**32 - 1
U24: constant(uint256) = 2**24 - 1


struct Job:
    id: uint256
    # The seal: the definition's hash 224, the eviction reward 32 bits.
    digest: uint256
    eviction_reward: uint256
    # The terms: 160, 40, 24, 24 and 8 bits.
    owner: address
    created_at: uint256
    fee_version: uint256
    revision: uint256
    has_own_account: bool
    # The progress: 96, 40, 40, 32, 32, 8 and 8 bits.
    budget: uint256
    expires_at: uint256
    last_run_at: uint256
    last_block: uint256
    runs: uint256
    failures: uint256
    status: uint256


struct Row:
    seal: uint256
    terms: uint256
    progress: uint256


# The progress is stored XOR this, so that the commonest result, Executed after one run, is zero.
DONE_ONCE: constant(uint256) = 1 << 16 | EXECUTED

rows: HashMap[uint256, Row]
variables: HashMap[uint256, uint256[types.MAX_VARIABLES]]

# From the top: the treasury's fees 144, the queue's length 48, and the next id 64 bits. Whatever
# changes the queue also pays the treasury, so one write does both.
counters: uint256

ONE_QUEUED: constant(uint256) = 1 << 64
FEES: constant(uint256) = 112


@deploy
def __init__():
    self.counters = 1


@internal
@view
def load(id: uint256) -> Job:
    row: Row = self.rows[id]
    if row.terms != 0:
        row.progress ^= DONE_ONCE
    return Job(
        id=id,
        digest=row.seal >> 32,
        eviction_reward=row.seal & U32,
        owner=convert(row.terms >> 96, address),
        created_at=(row.terms >> 56) & TIME,
        fee_version=(row.terms >> 32) & U24,
        revision=(row.terms >> 8) & U24,
        has_own_account=row.terms & 1 == 1,
        budget=row.progress >> 160,
        expires_at=(row.progress >> 120) & TIME,
        last_run_at=(row.progress >> 80) & TIME,
        last_block=(row.progress >> 48) & U32,
        runs=(row.progress >> 16) & U32,
        failures=(row.progress >> 8) & 255,
        status=row.progress & 255,
    )


@internal
@view
def require_pending(status: uint256, expires_at: uint256):
    if status != PENDING:
        errors.check(errors.UNKNOWN_JOB if status == 0 else errors.NOT_PENDING)
    if block.timestamp > expires_at:
        errors.check(errors.ALREADY_EXPIRED)


@internal
def save_terms(job: Job):
    assert job.revision <= U24 and job.budget <= MAX_BUDGET
    self.rows[job.id].seal = job.digest << 32 | job.eviction_reward
    self.rows[job.id].terms = (
        convert(job.owner, uint256) << 96
        | job.created_at << 56
        | job.fee_version << 32
        | job.revision << 8
        | convert(job.has_own_account, uint256)
    )


@internal
def save_progress(job: Job):
    self.rows[job.id].progress = DONE_ONCE ^ (
        job.budget << 160
        | job.expires_at << 120
        | job.last_run_at << 80
        | job.last_block << 48
        | job.runs << 16
        | job.failures << 8
        | job.status
    )


@internal
@view
def load_variables(id: uint256, first: uint256) -> DynArray[uint256, types.MAX_VARIABLES]:
    count: uint256 = (first >> header.VARIABLE_COUNT) & header.BYTE
    values: DynArray[uint256, types.MAX_VARIABLES] = []
    for i: uint256 in range(count, bound=types.MAX_VARIABLES):
        values.append(self.variables[id][i])
    return values


@internal
def save_variables(id: uint256, values: DynArray[uint256, types.MAX_VARIABLES]):
    for i: uint256 in range(len(values), bound=types.MAX_VARIABLES):
        self.variables[id][i] = values[i]
    log VariablesSet(id=id, values=values)


@internal
def enqueue() -> uint256:
    """
    @return The new job's id.
    """
    before: uint256 = self.counters
    self.counters = before + ONE_QUEUED + 1
    return before % ONE_QUEUED


@internal
def close(id: uint256, runs: uint256, failures: uint256, status: uint256, fee: uint256):
    """
    @param fee What the treasury gains.
    """
    self.rows[id].seal = 0
    self.rows[id].progress = DONE_ONCE ^ (runs << 16 | failures << 8 | status)
    self.counters = unsafe_sub(self.counters, ONE_QUEUED) + (fee << FEES)


@internal
def accrue(fee: uint256):
    self.counters += fee << FEES


@internal
def take_fees() -> uint256:
    before: uint256 = self.counters
    self.counters = before % (1 << FEES)
    return before >> FEES


@internal
@view
def queue_length() -> uint256:
    return self.counters % (1 << FEES) // ONE_QUEUED
