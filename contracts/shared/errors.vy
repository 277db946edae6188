# pragma version 0.4.3
"""
@title Errors
@notice Every refusal, as the selector of a Solidity-style error without arguments.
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
