# pragma version 0.4.3
"""
@title Channel types
@notice The structs of x402's `batch-settlement`, and the bounds that Vyper needs on them.
@dev Every call pays for the memory of a bound, whatever it carries.
"""

MAX_CLAIMS: constant(uint256) = 100
MAX_VOUCHER_SIGNATURE_BYTES: constant(uint256) = 160
MAX_SIGNATURE_BYTES: constant(uint256) = 512
MAX_COLLECTOR_DATA_BYTES: constant(uint256) = 1024


struct ChannelConfig:
    payer: address
    payerAuthorizer: address
    receiver: address
    receiverAuthorizer: address
    token: address
    withdrawDelay: uint40
    salt: bytes32


struct Voucher:
    channel: ChannelConfig
    maxClaimableAmount: uint128


struct VoucherClaim:
    voucher: Voucher
    signature: Bytes[MAX_VOUCHER_SIGNATURE_BYTES]
    totalClaimed: uint128
