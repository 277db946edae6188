# pragma version 0.4.3
"""
@title Messages
@notice The signed types of a job's life, and who signed them. Where two types are accepted, the
        one that covers the location is tried first and so costs least.
"""

from ..shared import ecdsa
from ..shared import eip712
from . import types

uses: eip712

ORDER_TYPEHASH: public(constant(bytes32)) = keccak256(
    "Order(bytes32 c,uint32 modelId,uint32 slaSecs,uint128 rateIn,uint128 rateOut,uint32 unitsIn,uint32 unitsOut,uint32 designated,uint64 expiresAt)"
)
LOCATED_ORDER_TYPEHASH: public(constant(bytes32)) = keccak256(
    "LocatedOrder(bytes32 c,uint32 modelId,uint32 slaSecs,uint128 rateIn,uint128 rateOut,uint32 unitsIn,uint32 unitsOut,uint32 designated,uint64 expiresAt,bytes taskCid)"
)
PREPAID_ORDER_TYPEHASH: public(constant(bytes32)) = keccak256(
    "PrepaidOrder(bytes32 c,uint32 modelId,uint32 slaSecs,uint128 rateIn,uint128 rateOut,uint32 unitsIn,uint32 unitsOut,uint32 designated,uint64 expiresAt,bytes taskCid,uint256 escrow)"
)
CLAIM_TYPEHASH: public(constant(bytes32)) = keccak256("Claim(bytes32 jobId,uint64 issuedAt)")
SETTLE_TYPEHASH: public(constant(bytes32)) = keccak256(
    "Settle(bytes32 jobId,uint32 completionTok,uint64 issuedAt)"
)
LOCATED_SETTLE_TYPEHASH: public(constant(bytes32)) = keccak256(
    "LocatedSettle(bytes32 jobId,uint32 completionTok,bytes resultCid,uint64 issuedAt)"
)
FAIL_TYPEHASH: public(constant(bytes32)) = keccak256("Fail(bytes32 jobId,uint64 issuedAt)")
CANCEL_TYPEHASH: public(constant(bytes32)) = keccak256("Cancel(bytes32 jobId,uint64 issuedAt)")

MAX_CLOCK_SKEW: constant(uint256) = 600


@internal
@view
def is_fresh(issued_at: uint64) -> bool:
    issued: uint256 = convert(issued_at, uint256)
    return unsafe_sub(max(issued, block.timestamp), min(issued, block.timestamp)) <= MAX_CLOCK_SKEW


@internal
@pure
def operation(job_id: bytes32, issued_at: uint64, sig: Bytes[ecdsa.MAX_BYTES]) -> types.Operation:
    return types.Operation(jobId=job_id, issuedAt=issued_at, sig=ecdsa.parse(sig))


@internal
@view
def signer_of(typehash: bytes32, operation: types.Operation) -> address:
    """
    @return Who signed a claim, fail or cancel, or the zero address.
    """
    struct_hash: bytes32 = keccak256(abi_encode(typehash, operation.jobId, operation.issuedAt))
    return ecdsa.recover(eip712.digest(struct_hash), operation.sig)


@internal
@view
def signed_prepaid_order(
    owner: address, order: types.Order, escrow: uint256, sig: ecdsa.Signature
) -> bool:
    return self.signed_order(owner, order, escrow, sig, PREPAID_ORDER_TYPEHASH, 12)


@internal
@view
def signed_wallet_order(owner: address, order: types.Order, sig: ecdsa.Signature) -> bool:
    if self.signed_order(owner, order, 0, sig, LOCATED_ORDER_TYPEHASH, 11):
        return True
    return self.signed_order(owner, order, 0, sig, ORDER_TYPEHASH, 10)


@internal
@view
def signed_settlement(operator: address, line: types.Settlement) -> bool:
    located: bytes32 = keccak256(
        abi_encode(
            LOCATED_SETTLE_TYPEHASH,
            line.jobId,
            line.completionTok,
            keccak256(line.resultCid),
            line.issuedAt,
        )
    )
    if self.signed(operator, located, line.sig):
        return True
    return self.signed(
        operator,
        keccak256(abi_encode(SETTLE_TYPEHASH, line.jobId, line.completionTok, line.issuedAt)),
        line.sig,
    )


@internal
@view
def signed(account: address, struct_hash: bytes32, sig: ecdsa.Signature) -> bool:
    return ecdsa.signed_by(account, eip712.digest(struct_hash), sig)


@internal
@view
def signed_order(
    owner: address,
    order: types.Order,
    escrow: uint256,
    sig: ecdsa.Signature,
    typehash: bytes32,
    words: uint256,
) -> bool:
    """
    @param words How many the type hashes, `typehash` included. Each of the three order types is
           the one before it and one more field.
    """
    longest: Bytes[12 * 32] = abi_encode(
        typehash,
        order.c,
        order.modelId,
        order.slaSecs,
        order.rateIn,
        order.rateOut,
        order.unitsIn,
        order.unitsOut,
        order.designated,
        order.expiresAt,
        keccak256(order.taskCid),
        escrow,
    )
    return self.signed(owner, keccak256(slice(longest, 0, unsafe_mul(32, words))), sig)
