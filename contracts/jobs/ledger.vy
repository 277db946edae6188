# pragma version 0.4.3
"""
@title Ledger
@notice The part of a job that changes, in one storage slot, which also points at the rest.
@dev From the high bits down: result pointer 64, row pointer 64, claimedAt 56, provider 32,
     completionTok 32, cause 4, state 4. A slot is never cleared: it is the job's replay guard.
"""


event Ended:
    jobId: indexed(bytes32)
    cause: uint8


struct Job:
    state: uint256
    cause: uint256
    provider_id: uint32  # zero until claimed
    claimed_at: uint256
    completion_tok: uint256
    row: uint256  # zero for an unknown job
    result: uint256  # zero until settled


# States
OPEN: constant(uint256) = 0
CLAIMED: constant(uint256) = 1
SETTLED: constant(uint256) = 2
CANCELLED: constant(uint256) = 3

# Why a job ended. Expiry takes no transaction, so it is reported and never stored.
BY_SETTLE: constant(uint256) = 1
BY_CANCEL: constant(uint256) = 2
BY_FAIL: constant(uint256) = 3
BY_RECLAIM: constant(uint256) = 4
BY_EXPIRY: constant(uint256) = 5

slots: HashMap[bytes32, uint256]


@internal
@view
def exists(job_id: bytes32) -> bool:
    return self.slots[job_id] != 0


@internal
def open(job_id: bytes32, row: uint256):
    self.slots[job_id] = row << 128


@internal
@view
def load(job_id: bytes32) -> Job:
    word: uint256 = self.slots[job_id]
    return Job(
        state=word & 15,
        cause=(word >> 4) & 15,
        provider_id=convert((word >> 40) & (2**32 - 1), uint32),
        claimed_at=(word >> 72) & (2**56 - 1),
        completion_tok=(word >> 8) & (2**32 - 1),
        row=(word >> 128) & (2**64 - 1),
        result=word >> 192,
    )


@internal
def store(job_id: bytes32, job: Job):
    self.slots[job_id] = (
        job.result << 192
        | job.row << 128
        | job.claimed_at << 72
        | convert(job.provider_id, uint256) << 40
        | job.completion_tok << 8
        | job.cause << 4
        | job.state
    )


@internal
def cancel(job_id: bytes32, job: Job, cause: uint256):
    """
    @notice End a job without a result.
    """
    job.state = CANCELLED
    job.cause = cause
    self.store(job_id, job)
    log Ended(jobId=job_id, cause=convert(cause, uint8))
