# pragma version 0.4.3
"""
@title Channel errors
@notice The channel contracts' reverts, as the selectors of Solidity-style errors.
@dev The build reads this file to list, in each contract's ABI, the errors that it can raise.
"""

# The escrow and its collector. The names are x402's.
INVALID_CHANNEL: constant(bytes4) = method_id("InvalidChannel()", output_type=bytes4)
WITHDRAW_DELAY_OUT_OF_RANGE: constant(bytes4) = method_id(
    "WithdrawDelayOutOfRange()", output_type=bytes4
)
ZERO_DEPOSIT: constant(bytes4) = method_id("ZeroDeposit()", output_type=bytes4)
INVALID_COLLECTOR: constant(bytes4) = method_id("InvalidCollector()", output_type=bytes4)
DEPOSIT_OVERFLOW: constant(bytes4) = method_id("DepositOverflow()", output_type=bytes4)
DEPOSIT_COLLECTION_FAILED: constant(bytes4) = method_id(
    "DepositCollectionFailed()", output_type=bytes4
)
EMPTY_BATCH: constant(bytes4) = method_id("EmptyBatch()", output_type=bytes4)
NOT_AUTHORIZED_TO_CLAIM: constant(bytes4) = method_id("NotAuthorizedToClaim()", output_type=bytes4)
NOT_RECEIVER_AUTHORIZER: constant(bytes4) = method_id("NotReceiverAuthorizer()", output_type=bytes4)
CLAIM_EXCEEDS_CEILING: constant(bytes4) = method_id("ClaimExceedsCeiling()", output_type=bytes4)
CLAIM_EXCEEDS_BALANCE: constant(bytes4) = method_id("ClaimExceedsBalance()", output_type=bytes4)
NOTHING_TO_WITHDRAW: constant(bytes4) = method_id("NothingToWithdraw()", output_type=bytes4)
WITHDRAWAL_ALREADY_PENDING: constant(bytes4) = method_id(
    "WithdrawalAlreadyPending()", output_type=bytes4
)
WITHDRAW_AMOUNT_EXCEEDS_AVAILABLE: constant(bytes4) = method_id(
    "WithdrawAmountExceedsAvailable()", output_type=bytes4
)
NOT_AUTHORIZED_TO_FINALIZE_WITHDRAW: constant(bytes4) = method_id(
    "NotAuthorizedToFinalizeWithdraw()", output_type=bytes4
)
WITHDRAWAL_NOT_PENDING: constant(bytes4) = method_id("WithdrawalNotPending()", output_type=bytes4)
WITHDRAW_DELAY_NOT_ELAPSED: constant(bytes4) = method_id(
    "WithdrawDelayNotElapsed()", output_type=bytes4
)
NOT_AUTHORIZED_TO_REFUND: constant(bytes4) = method_id(
    "NotAuthorizedToRefund()", output_type=bytes4
)
INVALID_REFUND_NONCE: constant(bytes4) = method_id("InvalidRefundNonce()", output_type=bytes4)
ZERO_REFUND: constant(bytes4) = method_id("ZeroRefund()", output_type=bytes4)
INVALID_SIGNATURE: constant(bytes4) = method_id("InvalidSignature()", output_type=bytes4)
ECDSA_INVALID_SIGNATURE: constant(bytes4) = method_id("ECDSAInvalidSignature()", output_type=bytes4)
ECDSA_INVALID_SIGNATURE_LENGTH: constant(bytes4) = method_id(
    "ECDSAInvalidSignatureLength(uint256)", output_type=bytes4
)
ECDSA_INVALID_SIGNATURE_S: constant(bytes4) = method_id(
    "ECDSAInvalidSignatureS(bytes32)", output_type=bytes4
)
SAFE_ERC20_FAILED_OPERATION: constant(bytes4) = method_id(
    "SafeERC20FailedOperation(address)", output_type=bytes4
)
REENTRANCY_GUARD_REENTRANT_CALL: constant(bytes4) = method_id(
    "ReentrancyGuardReentrantCall()", output_type=bytes4
)
FAILED_CALL: constant(bytes4) = method_id("FailedCall()", output_type=bytes4)
ONLY_X402_BATCH_SETTLEMENT: constant(bytes4) = method_id(
    "OnlyX402BatchSettlement()", output_type=bytes4
)

# The router and the payout contracts
FEE_TOO_HIGH: constant(bytes4) = method_id("FeeTooHigh()", output_type=bytes4)
WRONG_FEE_RATE: constant(bytes4) = method_id("WrongFeeRate()", output_type=bytes4)
WRONG_RECEIVER: constant(bytes4) = method_id("WrongReceiver()", output_type=bytes4)
WRONG_TOKEN: constant(bytes4) = method_id("WrongToken()", output_type=bytes4)
NO_PAYER_AUTHORIZER: constant(bytes4) = method_id("NoPayerAuthorizer()", output_type=bytes4)
GAS_FEE_TOO_LOW: constant(bytes4) = method_id("GasFeeTooLow()", output_type=bytes4)
NOT_THE_PAYER: constant(bytes4) = method_id("NotThePayer()", output_type=bytes4)
NOT_DEPOSITING: constant(bytes4) = method_id("NotDepositing()", output_type=bytes4)
NOT_THE_ROUTER: constant(bytes4) = method_id("NotTheRouter()", output_type=bytes4)
CLOSE_ALREADY_REQUESTED: constant(bytes4) = method_id("CloseAlreadyRequested()", output_type=bytes4)
CLOSE_NOT_REQUESTED: constant(bytes4) = method_id("CloseNotRequested()", output_type=bytes4)
CLOSE_DELAY_NOT_ELAPSED: constant(bytes4) = method_id("CloseDelayNotElapsed()", output_type=bytes4)
INVALID_PAYOUT_ADDRESS: constant(bytes4) = method_id("InvalidPayoutAddress()", output_type=bytes4)


@internal
@pure
def require(condition: bool, error: bytes4):
    if not condition:
        raw_revert(slice(convert(error, bytes32), 0, 4))


@internal
@pure
def require_with(condition: bool, error: bytes4, argument: bytes32):
    if not condition:
        raw_revert(concat(error, argument))
