# pragma version 0.4.3
"""
@title Defining
@notice How an owner creates a job and changes it. Creating is updating a job that has nothing yet.
@dev What touches the definition's bytes stays in the two entry points, even where that repeats a
     few lines: an internal function would need room for a copy, and every job would pay for it.
"""

from ...jobs import token
from ...shared import errors
from .. import header
from .. import types
from . import accounts
from . import fees
from . import ledger
from . import rewards
from . import running

uses: accounts
uses: fees
uses: ledger
uses: running
uses: token


struct Terms:
    definition: Bytes[types.MAX_DEFINITION_BYTES]
    metadata: Bytes[types.MAX_METADATA_BYTES]
    duration: uint256
    budget: uint256
    funds: DynArray[accounts.Fund, types.MAX_HOLDINGS]
    computeJobs: DynArray[bytes32, types.MAX_HOLDINGS]
    maxFee: uint256


# The terms without their two long fields.
struct Change:
    first: uint256
    reward: uint256
    digest: uint256
    duration: uint256
    budget: uint256
    funds: DynArray[accounts.Fund, types.MAX_HOLDINGS]
    compute_jobs: DynArray[bytes32, types.MAX_HOLDINGS]
    max_fee: uint256


event Created:
    id: indexed(uint256)
    owner: indexed(address)
    account: address
    salt: bytes32
    createdAt: uint256
    evictionReward: uint256
    feeVersion: uint256


event Defined:
    id: indexed(uint256)
    revision: uint256
    expiresAt: uint256
    budget: uint256
    fee: uint256
    definition: Bytes[types.MAX_DEFINITION_BYTES]
    metadata: Bytes[types.MAX_METADATA_BYTES]


# Leaves room under a transaction's 16,777,216 for the largest calldata, variables and sweep.
MAX_RUN_GAS: constant(uint256) = 13_000_000
MIN_CHECK_GAS: constant(uint256) = 100_000

START: constant(bytes4) = method_id("start()", output_type=bytes4)
MAX_STARTED_BYTES: constant(uint256) = 32 * (2 + types.MAX_VARIABLES)


@external
@payable
@nonreentrant
def create(terms: Terms, salt: bytes32) -> uint256:
    """
    @notice Create a job that the caller owns.
    @param salt Zero for the caller's default account, or else that of the job's own.
    @return The job's id.
    """
    errors.require(len(terms.definition) >= header.SIZE, errors.MALFORMED_DEFINITION)
    change: Change = Change(
        first=extract32(terms.definition, 0, output_type=uint256),
        reward=extract32(terms.definition, 32, output_type=uint256),
        digest=convert(keccak256(terms.definition), uint256) >> 32,
        duration=terms.duration,
        budget=terms.budget,
        funds=terms.funds,
        compute_jobs=terms.computeJobs,
        max_fee=terms.maxFee,
    )
    settings: fees.Fees = fees.at(0)
    fee: uint256 = fees.creation(settings, ledger.queue_length())
    job: ledger.Job = self.open(salt, settings.evictionReward)

    job, fee = self.apply(job, change, settings, fee)
    log Defined(
        id=job.id,
        revision=job.revision,
        expiresAt=job.expires_at,
        budget=job.budget,
        fee=fee,
        definition=terms.definition,
        metadata=terms.metadata,
    )
    if (change.first >> header.VARIABLE_COUNT) & header.BYTE != 0:
        values: DynArray[uint256, types.MAX_VARIABLES] = []
        context: types.Context = running.context_of(job, 0, 0)
        started: Bytes[MAX_STARTED_BYTES] = raw_call(
            running.interpreter,
            abi_encode(context, terms.definition, b"", values, method_id=START),
            max_outsize=MAX_STARTED_BYTES,
        )
        self.keep_started(job.id, started)
    return job.id


@external
@payable
@nonreentrant
def update(id: uint256, previous: Bytes[types.MAX_DEFINITION_BYTES], terms: Terms):
    """
    @notice Replace a Pending job's definition, and add to its time, its budget and its funds.
    @param previous The present definition, which has the reward and the variables to keep.
    """
    job: ledger.Job = ledger.load(id)
    ledger.require_pending(job.status, job.expires_at)
    errors.require(msg.sender == job.owner, errors.NOT_THE_OWNER)
    errors.require(
        convert(keccak256(previous), uint256) >> 32 == job.digest, errors.STALE_DEFINITION
    )
    errors.require(len(terms.definition) >= header.SIZE, errors.MALFORMED_DEFINITION)
    change: Change = Change(
        first=extract32(terms.definition, 0, output_type=uint256),
        reward=extract32(terms.definition, 32, output_type=uint256),
        digest=convert(keccak256(terms.definition), uint256) >> 32,
        duration=terms.duration,
        budget=terms.budget,
        funds=terms.funds,
        compute_jobs=terms.computeJobs,
        max_fee=terms.maxFee,
    )
    errors.require(
        not rewards.is_lowered(extract32(previous, 32, output_type=uint256), change.reward),
        errors.REWARD_LOWERED,
    )

    fee: uint256 = 0
    job, fee = self.apply(job, change, fees.at(job.fee_version), 0)
    log Defined(
        id=job.id,
        revision=job.revision,
        expiresAt=job.expires_at,
        budget=job.budget,
        fee=fee,
        definition=terms.definition,
        metadata=terms.metadata,
    )
    if (change.first >> header.VARIABLE_COUNT) & header.BYTE != 0:
        kept: uint256 = 0
        values: DynArray[uint256, types.MAX_VARIABLES] = []
        kept, values = self.carry(id, self.keys_of(previous), self.keys_of(terms.definition))
        context: types.Context = running.context_of(job, 0, kept)
        started: Bytes[MAX_STARTED_BYTES] = raw_call(
            running.interpreter,
            abi_encode(context, terms.definition, b"", values, method_id=START),
            max_outsize=MAX_STARTED_BYTES,
        )
        self.keep_started(job.id, started)


@internal
def open(salt: bytes32, eviction_reward: uint256) -> ledger.Job:
    """
    @return A job with an id and an account, but no definition, time or money.
    """
    job: ledger.Job = empty(ledger.Job)
    job.id = ledger.enqueue()
    job.status = ledger.PENDING
    job.owner = msg.sender
    job.created_at = block.timestamp
    job.expires_at = block.timestamp
    job.fee_version = fees.present_version()
    job.eviction_reward = eviction_reward
    job.has_own_account = salt != empty(bytes32)

    account: address = accounts.open(msg.sender, salt)
    if job.has_own_account:
        accounts.assign(job.id, account)
    log Created(
        id=job.id,
        owner=msg.sender,
        account=account,
        salt=salt,
        createdAt=block.timestamp,
        evictionReward=eviction_reward,
        feeVersion=job.fee_version,
    )
    return job


@internal
@payable
def apply(
    job: ledger.Job, change: Change, settings: fees.Fees, fee: uint256
) -> (ledger.Job, uint256):
    """
    @notice Check a change, store it, and take its money.
    @param fee What the owner owes already.
    @return The changed job, and the whole fee.
    """
    self.check_header(change.first)
    least: uint256 = change.reward >> rewards.LEAST
    most: uint256 = rewards.most(change.reward)
    errors.require(settings.minReward <= least and least <= most, errors.REWARD_TOO_LOW)
    duration: uint256 = job.expires_at - job.created_at
    errors.require(
        change.duration <= settings.maxDuration - duration and duration + change.duration != 0,
        errors.INVALID_DURATION,
    )

    is_new: bool = job.revision == 0
    runs: uint256 = (change.first >> header.RUNS) & header.COUNT
    budget: uint256 = job.budget + change.budget
    if runs != 0:
        errors.require(runs > job.runs, errors.RUNS_USED_UP)
        budget = max(budget, (runs - job.runs) * most)
    errors.require(budget >= least or not is_new, errors.BUDGET_TOO_LOW)
    escrow: uint256 = budget - job.budget
    fee += fees.for_adding(settings, duration, change.duration, escrow)
    errors.require(fee <= change.max_fee, errors.FEE_ABOVE_MAX)

    job.digest = change.digest
    job.revision += 1
    job.budget = budget
    job.expires_at += change.duration
    ledger.save_terms(job)
    ledger.save_progress(job)
    ledger.accrue(fee - job.eviction_reward if is_new else fee)

    if job.has_own_account:
        accounts.fund(job.id, change.funds, change.compute_jobs)
        errors.require(
            runs == 1 or len(accounts.holdings[job.id].compute_jobs) == 0,
            errors.COMPUTE_CANNOT_RECUR,
        )
    else:
        errors.require(
            msg.value == 0 and len(change.funds) == 0 and len(change.compute_jobs) == 0,
            errors.NEEDS_OWN_ACCOUNT,
        )
    if fee + escrow != 0:
        token.check(token.pull_approved(msg.sender, fee + escrow))
    return job, fee


@internal
@pure
def check_header(first: uint256):
    errors.require(first >> header.VERSION == header.CURRENT_VERSION, errors.UNKNOWN_VERSION)
    call_gas: uint256 = (first >> header.GAS) & header.COUNT
    check_gas: uint256 = (first >> header.CHECK_GAS) & header.COUNT
    errors.require(call_gas + check_gas <= MAX_RUN_GAS, errors.GAS_TOO_HIGH)
    errors.require(
        check_gas >= MIN_CHECK_GAS + call_gas // 16
        and (first >> header.MAX_FAILURES) & header.BYTE != 0
        and (first >> header.VARIABLE_COUNT) & header.BYTE <= types.MAX_VARIABLES
        and (first >> header.EXECUTIONS) & header.POINTER != 0,
        errors.MALFORMED_DEFINITION,
    )
    errors.require(
        first & header.OFF_CHAIN == 0 or (first >> header.KEEPERS) & header.POINTER != 0,
        errors.KEEPERS_REQUIRED,
    )


@internal
@pure
def keys_of(definition: Bytes[types.MAX_DEFINITION_BYTES]) -> DynArray[bytes8, types.MAX_VARIABLES]:
    first: uint256 = extract32(definition, 0, output_type=uint256)
    table: uint256 = (first >> header.VARIABLES) & header.POINTER
    count: uint256 = (first >> header.VARIABLE_COUNT) & header.BYTE
    keys: DynArray[bytes8, types.MAX_VARIABLES] = []
    for i: uint256 in range(count, bound=types.MAX_VARIABLES):
        keys.append(convert(slice(definition, table + header.VARIABLE_SIZE * i, 8), bytes8))
    return keys


@internal
@view
def carry(
    id: uint256,
    old_keys: DynArray[bytes8, types.MAX_VARIABLES],
    keys: DynArray[bytes8, types.MAX_VARIABLES],
) -> (uint256, DynArray[uint256, types.MAX_VARIABLES]):
    """
    @return A bit for each variable whose key the job had already, and the values in the new order.
    """
    kept: uint256 = 0
    values: DynArray[uint256, types.MAX_VARIABLES] = []
    for key: bytes8 in keys:
        carried: uint256 = 0
        for i: uint256 in range(len(old_keys), bound=types.MAX_VARIABLES):
            if old_keys[i] == key:
                carried = ledger.variables[id][i]
                kept |= 1 << len(values)
        values.append(carried)
    return kept, values


@internal
def keep_started(id: uint256, started: Bytes[MAX_STARTED_BYTES]):
    ledger.save_variables(id, abi_decode(started, DynArray[uint256, types.MAX_VARIABLES]))
