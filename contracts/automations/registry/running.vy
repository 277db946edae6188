# pragma version 0.4.3
"""
@title Running
@notice What keepers call. The interpreter decides and acts, and this pays and keeps count.
"""

from ...shared import errors
from .. import header
from .. import types
from . import accounts
from . import earnings
from . import endings
from . import ledger
from . import rewards

uses: accounts
uses: earnings
uses: endings
uses: ledger


event Ran:
    id: indexed(uint256)
    keeper: indexed(address)
    run: uint256
    execution: uint256
    succeeded: bool
    reward: uint256
    ranAt: uint256


event RunFailed:
    id: indexed(uint256)
    index: uint256
    reason: Bytes[types.MAX_REASON_BYTES]


RUN: constant(bytes4) = method_id("run()", output_type=bytes4)
EVALUATE: constant(bytes4) = method_id(
    "evaluate((uint256,uint256,address,address,address,uint256,uint256,uint256,uint256,uint256),bytes,bytes,uint256[])",
    output_type=bytes4,
)

# Most definitions are no longer than this.
SMALL: constant(uint256) = 1_024

# Enough to encode the largest request and reach the interpreter, after the check of the gas.
CALL_OVERHEAD: constant(uint256) = 20_000

interpreter: public(immutable(address))


@deploy
def __init__(automation_interpreter: address):
    interpreter = automation_interpreter


@external
@nonreentrant
def execute(
    id: uint256,
    revision: uint256,
    definition: Bytes[types.MAX_DEFINITION_BYTES],
    due: uint256,
    inputs: Bytes[types.MAX_INPUT_BYTES],
) -> bool:
    """
    @notice Run a job whose condition holds, for its reward.
    @param due The due time to use, if the schedule is a cron.
    @param inputs Signed outside values, and an off-chain resolver's bytes.
    @return Whether its calls succeeded. The caller is paid either way.
    """
    job: ledger.Job = ledger.load(id)
    self.require_current(job, revision, keccak256(definition))
    first: uint256 = extract32(definition, 0, output_type=uint256)
    reward: uint256 = rewards.present(extract32(definition, 32, output_type=uint256))
    if job.last_block == block.number & ledger.U32 and job.runs != 0:
        errors.check(errors.ALREADY_RAN_IN_BLOCK)
    if reward > job.budget:
        errors.check(errors.BUDGET_TOO_LOW)

    context: types.Context = self.context_of(job, due, 0)
    variables: DynArray[uint256, types.MAX_VARIABLES] = []
    if (first >> header.VARIABLE_COUNT) & header.BYTE != 0:
        variables = ledger.load_variables(id, first)
    limit: uint256 = self.gas_for(first)

    # The two branches do the same. Memory is laid out for a type's bound, and the second one's
    # costs 3,000 gas more.
    succeeded: bool = False
    answer: Bytes[types.MAX_OUTCOME_BYTES] = b""
    if len(definition) <= SMALL and len(inputs) == 0:
        succeeded, answer = raw_call(
            interpreter,
            abi_encode(context, convert(definition, Bytes[SMALL]), b"", variables, method_id=RUN),
            max_outsize=types.MAX_OUTCOME_BYTES,
            gas=limit,
            revert_on_failure=False,
        )
    else:
        succeeded, answer = raw_call(
            interpreter,
            abi_encode(context, definition, inputs, variables, method_id=RUN),
            max_outsize=types.MAX_OUTCOME_BYTES,
            gas=limit,
            revert_on_failure=False,
        )
    if not succeeded and (len(answer) < 4 or slice(answer, 0, 4) != x"00000000"):
        self.refuse(answer)

    outcome: uint256 = extract32(answer, 0, output_type=uint256)
    job.budget = unsafe_sub(job.budget, reward)
    job.runs = unsafe_add(job.runs, 1)
    job.last_run_at = block.timestamp
    job.last_block = block.number & ledger.U32
    job.failures = 0 if succeeded else job.failures + 1
    earnings.credit(msg.sender, reward)
    log Ran(
        id=id,
        keeper=msg.sender,
        run=job.runs,
        execution=outcome & header.BYTE,
        succeeded=succeeded,
        reward=reward,
        ranAt=block.timestamp,
    )
    if len(answer) > 32:
        self.record_details(id, succeeded, answer)

    self.go_on_or_end(job, first, succeeded, outcome >> types.ENDING)
    return succeeded


@external
@nonreentrant
def stop(
    id: uint256,
    revision: uint256,
    definition: Bytes[types.MAX_DEFINITION_BYTES],
    inputs: Bytes[types.MAX_INPUT_BYTES],
):
    """
    @notice End a job whose `stopWhen` holds, for its eviction reward. The owner pays no fee.
    """
    job: ledger.Job = ledger.load(id)
    self.require_current(job, revision, keccak256(definition))
    first: uint256 = extract32(definition, 0, output_type=uint256)
    program: uint256 = (first >> header.STOP_WHEN) & header.POINTER
    errors.require(program != 0, errors.CONDITION_FALSE)

    context: types.Context = self.context_of(job, 0, program)
    variables: DynArray[uint256, types.MAX_VARIABLES] = ledger.load_variables(id, first)
    limit: uint256 = self.gas_for(first)
    computed: bool = False
    answer: Bytes[32] = b""
    computed, answer = raw_call(
        interpreter,
        abi_encode(context, definition, inputs, variables, method_id=EVALUATE),
        max_outsize=32,
        gas=limit,
        revert_on_failure=False,
    )
    if not computed:
        self.refuse(answer)
    errors.require(convert(answer, uint256) != 0, errors.CONDITION_FALSE)

    endings.end(job, ledger.CANCELLED, endings.BY_STOP, 0)


@internal
@view
def require_current(job: ledger.Job, revision: uint256, definition_hash: bytes32):
    ledger.require_pending(job.status, job.expires_at)
    if revision != job.revision or convert(definition_hash, uint256) >> 32 != job.digest:
        errors.check(errors.STALE_DEFINITION)


@internal
@view
def context_of(job: ledger.Job, due: uint256, program: uint256) -> types.Context:
    return types.Context(
        id=job.id,
        revision=job.revision,
        owner=job.owner,
        account=accounts.of_job(job.id, job.owner, job.has_own_account),
        keeper=msg.sender,
        createdAt=job.created_at,
        lastRunAt=job.last_run_at,
        runs=job.runs,
        due=due,
        program=program,
    )


@internal
@view
def gas_for(first: uint256) -> uint256:
    """
    @return The gas that the interpreter gets. It is all there, or this reverts, so nothing inside a
            run can depend on the transaction's limit.
    """
    limit: uint256 = unsafe_add(
        (first >> header.GAS) & header.COUNT, (first >> header.CHECK_GAS) & header.COUNT
    )
    if msg.gas < unsafe_add(unsafe_add(limit, limit // 63), CALL_OVERHEAD):
        errors.check(errors.OUT_OF_GAS)
    return limit


@internal
@pure
def refuse(reason: Bytes[types.MAX_OUTCOME_BYTES]):
    errors.require(len(reason) >= 4, errors.RUN_ABORTED)
    raw_revert(reason)


@internal
def record_details(id: uint256, succeeded: bool, answer: Bytes[types.MAX_OUTCOME_BYTES]):
    outcome: uint256 = 0
    variables: DynArray[uint256, types.MAX_VARIABLES] = []
    reason: Bytes[types.MAX_REASON_BYTES] = b""
    outcome, variables, reason = abi_decode(
        answer, (uint256, DynArray[uint256, types.MAX_VARIABLES], Bytes[types.MAX_REASON_BYTES])
    )
    if not succeeded:
        log RunFailed(id=id, index=(outcome >> types.FAILED_CALL) & header.BYTE, reason=reason)
    if len(variables) != 0:
        ledger.save_variables(id, variables)


@internal
def go_on_or_end(job: ledger.Job, first: uint256, succeeded: bool, ending: uint256):
    runs: uint256 = (first >> header.RUNS) & header.COUNT
    max_failures: uint256 = 1 if runs == 1 else (first >> header.MAX_FAILURES) & header.BYTE
    if job.failures >= max_failures:
        endings.end(job, ledger.FAILED, endings.BY_FAILURES, 0)
    elif ending == types.UNCOMPUTABLE:
        endings.end(job, ledger.EXECUTED if succeeded else ledger.FAILED, endings.BY_UPDATE, 0)
    elif ending == types.UNTIL_HOLDS:
        endings.end(job, ledger.EXECUTED, endings.BY_UNTIL, 0)
    elif job.runs == runs or job.runs == ledger.U32:
        endings.end(job, ledger.EXECUTED, endings.BY_RUNS, 0)
    else:
        ledger.save_progress(job)
