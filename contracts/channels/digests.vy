# pragma version 0.4.3
"""
@title Channel digests
@notice The EIP-712 messages of x402's `batch-settlement`.
@dev The domain is worked out on each use, because code that is placed at x402's canonical address
     has run no constructor.
"""

from . import types

NAME: constant(String[21]) = "x402 Batch Settlement"
VERSION: constant(String[1]) = "1"
DOMAIN_TYPEHASH: constant(bytes32) = keccak256(
    "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)
CHANNEL_CONFIG_TYPEHASH: public(constant(bytes32)) = keccak256(
    "ChannelConfig(address payer,address payerAuthorizer,address receiver,address receiverAuthorizer,address token,uint40 withdrawDelay,bytes32 salt)"
)
VOUCHER_TYPEHASH: public(constant(bytes32)) = keccak256(
    "Voucher(bytes32 channelId,uint128 maxClaimableAmount)"
)
REFUND_TYPEHASH: public(constant(bytes32)) = keccak256(
    "Refund(bytes32 channelId,uint256 nonce,uint128 amount)"
)
CLAIM_ENTRY_TYPEHASH: public(constant(bytes32)) = keccak256(
    "ClaimEntry(bytes32 channelId,uint128 maxClaimableAmount,uint128 totalClaimed)"
)
CLAIM_BATCH_TYPEHASH: public(constant(bytes32)) = keccak256(
    "ClaimBatch(ClaimEntry[] claims)ClaimEntry(bytes32 channelId,uint128 maxClaimableAmount,uint128 totalClaimed)"
)


@external
@view
def eip712Domain() -> (
    bytes1, String[21], String[1], uint256, address, bytes32, DynArray[uint256, 1]
):
    """
    @notice Return the signing domain, as ERC-5267 describes it.
    """
    return 0x0f, NAME, VERSION, chain.id, self, empty(bytes32), []


@external
@view
def getChannelId(config: types.ChannelConfig) -> bytes32:
    return self.channel_id(config)


@external
@view
def getVoucherDigest(channelId: bytes32, maxClaimableAmount: uint128) -> bytes32:
    return self.voucher(channelId, maxClaimableAmount)


@external
@view
def getRefundDigest(channelId: bytes32, nonce: uint256, amount: uint128) -> bytes32:
    return self.refund(channelId, nonce, amount)


@external
@view
def getClaimBatchDigest(voucherClaims: DynArray[types.VoucherClaim, types.MAX_CLAIMS]) -> bytes32:
    entries: DynArray[bytes32, types.MAX_CLAIMS] = []
    for row: types.VoucherClaim in voucherClaims:
        entries.append(self.claim_entry(self.channel_id(row.voucher.channel), row))
    return self.claim_batch(entries)


@internal
@view
def channel_id(config: types.ChannelConfig) -> bytes32:
    return self.digest(keccak256(abi_encode(CHANNEL_CONFIG_TYPEHASH, config)))


@internal
@view
def voucher(id: bytes32, ceiling: uint128) -> bytes32:
    return self.digest(keccak256(abi_encode(VOUCHER_TYPEHASH, id, ceiling)))


@internal
@view
def refund(id: bytes32, nonce: uint256, amount: uint128) -> bytes32:
    return self.digest(keccak256(abi_encode(REFUND_TYPEHASH, id, nonce, amount)))


@internal
@pure
def claim_entry(id: bytes32, row: types.VoucherClaim) -> bytes32:
    return keccak256(
        abi_encode(CLAIM_ENTRY_TYPEHASH, id, row.voucher.maxClaimableAmount, row.totalClaimed)
    )


@internal
@view
def claim_batch(entries: DynArray[bytes32, types.MAX_CLAIMS]) -> bytes32:
    # EIP-712 hashes an array without its length, which is the encoding's first word.
    joined: bytes32 = keccak256(
        slice(abi_encode(entries, ensure_tuple=False), 32, 32 * len(entries))
    )
    return self.digest(keccak256(abi_encode(CLAIM_BATCH_TYPEHASH, joined)))


@internal
@view
def digest(struct_hash: bytes32) -> bytes32:
    separator: bytes32 = keccak256(
        abi_encode(DOMAIN_TYPEHASH, keccak256(NAME), keccak256(VERSION), chain.id, self)
    )
    return keccak256(concat(x"1901", separator, struct_hash))
