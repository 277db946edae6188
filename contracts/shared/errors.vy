# pragma version 0.4.3
"""
@title Errors
@notice Every refusal, as the selector of a Solidity-style error.
@dev The build reads this file to list, in each contract's ABI, the errors that it can raise.
"""

OK: constant(bytes4) = empty(bytes4)

# Posting
EMPTY_TASK_CID: constant(bytes4) = method_id("EmptyTaskCid()", output_type=bytes4)
SLA_NOT_ALLOWED: constant(bytes4) = method_id("SlaNotAllowed()", output_type=bytes4)
ALREADY_EXPIRED: constant(bytes4) = method_id("AlreadyExpired()", output_type=bytes4)
EXPIRY_TOO_FAR: constant(bytes4) = method_id("ExpiryTooFar()", output_type=bytes4)
UNKNOWN_MODEL: constant(bytes4) = method_id("UnknownModel()", output_type=bytes4)
MODEL_DISABLED: constant(bytes4) = method_id("ModelDisabled()", output_type=bytes4)
INVALID_ORDER_SIGNATURE: constant(bytes4) = method_id("InvalidOrderSignature()", output_type=bytes4)
DUPLICATE_JOB: constant(bytes4) = method_id("DuplicateJob()", output_type=bytes4)
CAP_OVERFLOW: constant(bytes4) = method_id("CapOverflow()", output_type=bytes4)
INVALID_PAYMENT_AUTHORIZATION: constant(bytes4) = method_id(
    "InvalidPaymentAuthorization()", output_type=bytes4
)
ESCROW_TOO_HIGH: constant(bytes4) = method_id("EscrowTooHigh()", output_type=bytes4)
LENGTH_MISMATCH: constant(bytes4) = method_id("LengthMismatch()", output_type=bytes4)

# Claiming
UNKNOWN_JOB: constant(bytes4) = method_id("UnknownJob()", output_type=bytes4)
NOT_OPEN: constant(bytes4) = method_id("NotOpen()", output_type=bytes4)
STALE_OP: constant(bytes4) = method_id("StaleOp()", output_type=bytes4)
UNKNOWN_PROVIDER: constant(bytes4) = method_id("UnknownProvider()", output_type=bytes4)
NOT_LISTED: constant(bytes4) = method_id("NotListed()", output_type=bytes4)
MODEL_NOT_ALLOWED: constant(bytes4) = method_id("ModelNotAllowed()", output_type=bytes4)
NOT_DESIGNATED: constant(bytes4) = method_id("NotDesignated()", output_type=bytes4)
AT_CAPACITY: constant(bytes4) = method_id("AtCapacity()", output_type=bytes4)
NOT_JOB_REGISTRY: constant(bytes4) = method_id("NotJobRegistry()", output_type=bytes4)

# Ending
NOT_CLAIMED: constant(bytes4) = method_id("NotClaimed()", output_type=bytes4)
NOT_THE_CLAIMANT: constant(bytes4) = method_id("NotTheClaimant()", output_type=bytes4)
SLA_EXPIRED: constant(bytes4) = method_id("SlaExpired()", output_type=bytes4)
EMPTY_RESULT_CID: constant(bytes4) = method_id("EmptyResultCid()", output_type=bytes4)
SLA_NOT_EXPIRED: constant(bytes4) = method_id("SlaNotExpired()", output_type=bytes4)
NOT_THE_OWNER: constant(bytes4) = method_id("NotTheOwner()", output_type=bytes4)
NOT_CANCELLABLE: constant(bytes4) = method_id("NotCancellable()", output_type=bytes4)

# Money
INSUFFICIENT_BALANCE: constant(bytes4) = method_id("InsufficientBalance()", output_type=bytes4)
INVALID_RECIPIENT: constant(bytes4) = method_id("InvalidRecipient()", output_type=bytes4)
WITHDRAWAL_EXPIRED: constant(bytes4) = method_id("WithdrawalExpired()", output_type=bytes4)
INVALID_WITHDRAWAL_SIGNATURE: constant(bytes4) = method_id(
    "InvalidWithdrawalSignature()", output_type=bytes4
)
TRANSFER_FAILED: constant(bytes4) = method_id("TransferFailed()", output_type=bytes4)
TOKEN_OUT_OF_GAS: constant(bytes4) = method_id("TokenOutOfGas()", output_type=bytes4)

# Curation
NOT_CURATION: constant(bytes4) = method_id("NotCuration()", output_type=bytes4)
NOT_PENDING_CURATION: constant(bytes4) = method_id("NotPendingCuration()", output_type=bytes4)
ZERO_CURATION: constant(bytes4) = method_id("ZeroCuration()", output_type=bytes4)
FEE_TOO_HIGH: constant(bytes4) = method_id("FeeTooHigh()", output_type=bytes4)
ZERO_TREASURY: constant(bytes4) = method_id("ZeroTreasury()", output_type=bytes4)

# Providers
UNKNOWN_PROVIDER_ID: constant(bytes4) = method_id("UnknownProviderId()", output_type=bytes4)
NOT_A_PROVIDER: constant(bytes4) = method_id("NotAProvider()", output_type=bytes4)
ZERO_OPERATOR: constant(bytes4) = method_id("ZeroOperator()", output_type=bytes4)
DUPLICATE_OPERATOR: constant(bytes4) = method_id("DuplicateOperator()", output_type=bytes4)

# Defining an automation
UNKNOWN_VERSION: constant(bytes4) = method_id("UnknownVersion()", output_type=bytes4)
MALFORMED_DEFINITION: constant(bytes4) = method_id("MalformedDefinition()", output_type=bytes4)
GAS_TOO_HIGH: constant(bytes4) = method_id("GasTooHigh()", output_type=bytes4)
KEEPERS_REQUIRED: constant(bytes4) = method_id("KeepersRequired()", output_type=bytes4)
REWARD_TOO_LOW: constant(bytes4) = method_id("RewardTooLow()", output_type=bytes4)
REWARD_LOWERED: constant(bytes4) = method_id("RewardLowered()", output_type=bytes4)
RUNS_USED_UP: constant(bytes4) = method_id("RunsUsedUp()", output_type=bytes4)
INVALID_DURATION: constant(bytes4) = method_id("InvalidDuration()", output_type=bytes4)
BUDGET_TOO_LOW: constant(bytes4) = method_id("BudgetTooLow()", output_type=bytes4)
FEE_ABOVE_MAX: constant(bytes4) = method_id("FeeAboveMax()", output_type=bytes4)
ACCOUNT_IN_USE: constant(bytes4) = method_id("AccountInUse()", output_type=bytes4)
NEEDS_OWN_ACCOUNT: constant(bytes4) = method_id("NeedsOwnAccount()", output_type=bytes4)
TOO_MANY_TOKENS: constant(bytes4) = method_id("TooManyTokens()", output_type=bytes4)
COMPUTE_CANNOT_RECUR: constant(bytes4) = method_id("ComputeCannotRecur()", output_type=bytes4)
INVALID_FEES: constant(bytes4) = method_id("InvalidFees()", output_type=bytes4)
WRONG_WIRING: constant(bytes4) = method_id("WrongWiring()", output_type=bytes4)

# Running and ending an automation
NOT_PENDING: constant(bytes4) = method_id("NotPending()", output_type=bytes4)
STALE_DEFINITION: constant(bytes4) = method_id("StaleDefinition()", output_type=bytes4)
ALREADY_RAN_IN_BLOCK: constant(bytes4) = method_id("AlreadyRanInBlock()", output_type=bytes4)
OUT_OF_GAS: constant(bytes4) = method_id("OutOfGas()", output_type=bytes4)
NOT_A_KEEPER: constant(bytes4) = method_id("NotAKeeper()", output_type=bytes4)
NOT_DUE: constant(bytes4) = method_id("NotDue()", output_type=bytes4)
CONDITION_FALSE: constant(bytes4) = method_id("ConditionFalse()", output_type=bytes4)
CHECK_FAILED: constant(bytes4) = method_id("CheckFailed()", output_type=bytes4)
WRONG_SELECTOR: constant(bytes4) = method_id("WrongSelector()", output_type=bytes4)
CALL_FAILED: constant(bytes4) = method_id("CallFailed(uint256,bytes)", output_type=bytes4)
RUN_ABORTED: constant(bytes4) = method_id("RunAborted()", output_type=bytes4)
NOT_EXPIRED: constant(bytes4) = method_id("NotExpired()", output_type=bytes4)
NOT_ENDED: constant(bytes4) = method_id("NotEnded()", output_type=bytes4)
COMPUTE_JOB_RUNNING: constant(bytes4) = method_id("ComputeJobRunning()", output_type=bytes4)
MALFORMED_BATCH: constant(bytes4) = method_id("MalformedBatch()", output_type=bytes4)
NOT_THE_REGISTRY: constant(bytes4) = method_id("NotTheRegistry()", output_type=bytes4)
NOT_THE_INTERPRETER: constant(bytes4) = method_id("NotTheInterpreter()", output_type=bytes4)

# Why an expression has no value
OVERFLOW: constant(bytes4) = method_id("Overflow()", output_type=bytes4)
DIVISION_BY_ZERO: constant(bytes4) = method_id("DivisionByZero()", output_type=bytes4)
TEXT_UNKNOWN: constant(bytes4) = method_id("TextUnknown()", output_type=bytes4)
READ_FAILED: constant(bytes4) = method_id("ReadFailed()", output_type=bytes4)
INPUT_REFUSED: constant(bytes4) = method_id("InputRefused()", output_type=bytes4)

# Why a call that did not revert has failed
NO_CODE: constant(bytes4) = method_id("NoCode()", output_type=bytes4)
UNEXPECTED_RESULT: constant(bytes4) = method_id("UnexpectedResult()", output_type=bytes4)


@internal
@pure
def as_bytes(error: bytes4) -> Bytes[4]:
    return slice(convert(error, bytes32), 0, 4)


@internal
@pure
def check(refusal: bytes4):
    """
    @notice Revert with `refusal`, unless it is `OK`.
    """
    if refusal != OK:
        raw_revert(self.as_bytes(refusal))


@internal
@pure
def require(condition: bool, error: bytes4):
    if not condition:
        raw_revert(self.as_bytes(error))
