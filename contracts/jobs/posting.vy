# pragma version 0.4.3
"""
@title Posting
@notice How an order becomes an Open job. No money moves until the job is claimed.
"""

from ..shared import ecdsa
from ..shared import errors
from . import ledger
from . import messages
from . import pages
from . import pricing
from . import roster
from . import rows
from . import settings
from . import token
from . import types

uses: ledger
uses: messages
uses: pages
uses: roster
uses: rows
uses: settings
uses: token


event Posted:
    jobId: indexed(bytes32)
    modelId: indexed(uint32)
    designated: indexed(uint32)
    owner: address
    c: bytes32
    expiresAt: uint64
    slaSecs: uint32
    rateIn: uint128
    rateOut: uint128
    unitsIn: uint32
    unitsOut: uint32
    gasFee: uint128
    taskCid: Bytes[types.MAX_CID_BYTES]


event Prepaid:
    jobId: indexed(bytes32)


event PostSkipped:
    index: indexed(uint256)
    reason: Bytes[4]


MAX_EXPIRY: public(constant(uint64)) = 86_400

MAX_DRAFT_BYTES: constant(uint256) = pages.BLANK_BYTES + types.MAX_LINES * rows.MAX_BYTES


# Anyone, with the owner's signatures


@external
@nonreentrant
def post(
    order: types.Order,
    owner: address,
    orderSig: Bytes[ecdsa.MAX_BYTES],
    authSig: Bytes[ecdsa.MAX_BYTES],
):
    """
    @notice Open a job.
    @param orderSig A `LocatedOrder` or an `Order` to pay from the wallet, a `PrepaidOrder` to pay
           from the balance.
    @param authSig The EIP-3009 authorization for the exact escrow. Empty for a `PrepaidOrder`.
    """
    refusal: bytes4 = errors.OK
    row: Bytes[rows.MAX_BYTES] = b""
    refusal, row = self.try_post(order, owner, orderSig, authSig, pages.BLANK_BYTES)
    errors.check(refusal)

    pages.write(row)


@external
@nonreentrant
def postMany(
    orders: DynArray[types.Order, types.MAX_LINES],
    owners: DynArray[address, types.MAX_LINES],
    orderSigs: DynArray[Bytes[ecdsa.MAX_BYTES], types.MAX_LINES],
    authSigs: DynArray[Bytes[ecdsa.MAX_BYTES], types.MAX_LINES],
) -> DynArray[bytes4, types.MAX_LINES]:
    """
    @notice `post` for each line, skipping those that are refused. The rows share one page.
    @return For each line zero, or its refusal.
    """
    count: uint256 = len(orders)
    errors.require(
        len(owners) == count and len(orderSigs) == count and len(authSigs) == count,
        errors.LENGTH_MISMATCH,
    )

    outcomes: DynArray[bytes4, types.MAX_LINES] = []
    refusal: bytes4 = errors.OK
    row: Bytes[rows.MAX_BYTES] = b""
    draft: Bytes[MAX_DRAFT_BYTES] = pages.BLANK
    for i: uint256 in range(count, bound=types.MAX_LINES):
        refusal, row = self.try_post(orders[i], owners[i], orderSigs[i], authSigs[i], len(draft))
        outcomes.append(refusal)
        if refusal == errors.OK:
            draft = convert(concat(draft, row), Bytes[MAX_DRAFT_BYTES])
        else:
            log PostSkipped(index=i, reason=errors.as_bytes(refusal))
    if len(draft) > pages.BLANK_BYTES:
        pages.record(raw_create(draft))
    return outcomes


# The owner


@external
@nonreentrant
def postAsSender(order: types.Order, maxEscrow: uint256) -> bytes32:
    """
    @notice Open a prepaid job that the caller owns. It serves contracts, which cannot sign.
    @param maxEscrow The most that the caller will escrow, in case the fees have just changed.
    @return The job's id.
    """
    job_id: bytes32 = self.id_of(msg.sender, order.c)
    terms: types.Terms = self.terms_of(order, msg.sender)
    terms.prepaid = True
    errors.check(self.order_refusal(order))
    errors.check(self.job_refusal(job_id, terms))
    errors.require(pricing.escrow(terms) <= maxEscrow, errors.ESCROW_TOO_HIGH)

    pages.write(self.open(job_id, order, terms, empty(ecdsa.Signature), pages.BLANK_BYTES))
    return job_id


# Internals


@internal
def try_post(
    order: types.Order,
    owner: address,
    order_sig: Bytes[ecdsa.MAX_BYTES],
    auth_sig: Bytes[ecdsa.MAX_BYTES],
    draft_size: uint256,
) -> (bytes4, Bytes[rows.MAX_BYTES]):
    """
    @return A refusal, or the job's row, which the caller must append to its draft of the next page.
    """
    refusal: bytes4 = self.order_refusal(order)
    if refusal != errors.OK:
        return refusal, b""

    terms: types.Terms = self.terms_of(order, owner)
    escrow: uint256 = pricing.escrow(terms)
    sig: ecdsa.Signature = ecdsa.parse(order_sig)
    terms.prepaid = len(auth_sig) == 0 and messages.signed_prepaid_order(owner, order, escrow, sig)
    if not terms.prepaid and not messages.signed_wallet_order(owner, order, sig):
        return errors.INVALID_ORDER_SIGNATURE, b""

    job_id: bytes32 = self.id_of(owner, order.c)
    refusal = self.job_refusal(job_id, terms)
    if refusal != errors.OK:
        return refusal, b""
    # Checked now, or anyone could copy a pending post with a junk authorization and use up its `c`.
    auth: ecdsa.Signature = ecdsa.parse(auth_sig)
    payment: token.Payment = token.Payment(
        payer=owner, amount=escrow, valid_before=terms.expires_at + 1, nonce=job_id
    )
    if not terms.prepaid and not token.is_authorized(payment, auth):
        return errors.INVALID_PAYMENT_AUTHORIZATION, b""

    return errors.OK, self.open(job_id, order, terms, auth, draft_size)


@internal
@view
def order_refusal(order: types.Order) -> bytes4:
    expires_at: uint256 = convert(order.expiresAt, uint256)
    if len(order.taskCid) == 0:
        return errors.EMPTY_TASK_CID
    if not settings.allowedSla[order.slaSecs]:
        return errors.SLA_NOT_ALLOWED
    if expires_at <= block.timestamp:
        return errors.ALREADY_EXPIRED
    if expires_at > unsafe_add(block.timestamp, convert(MAX_EXPIRY, uint256)):
        return errors.EXPIRY_TOO_FAR
    if staticcall roster.registry.modelEnabled(order.modelId):
        return errors.OK
    if staticcall roster.registry.modelExists(order.modelId):
        return errors.MODEL_DISABLED
    return errors.UNKNOWN_MODEL


@internal
@view
def job_refusal(job_id: bytes32, terms: types.Terms) -> bytes4:
    if ledger.exists(job_id):
        return errors.DUPLICATE_JOB
    if pricing.cap(terms) >> 128 != 0:
        return errors.CAP_OVERFLOW
    return errors.OK


@internal
def open(
    job_id: bytes32,
    order: types.Order,
    terms: types.Terms,
    auth: ecdsa.Signature,
    draft_size: uint256,
) -> Bytes[rows.MAX_BYTES]:
    """
    @dev The slot is written before its page exists, so that a batch's later lines find it taken.
    """
    row: rows.Row = rows.encode(terms, order, auth, draft_size)
    ledger.open(job_id, row.pointer)
    log Posted(
        jobId=job_id,
        modelId=order.modelId,
        designated=order.designated,
        owner=terms.owner,
        c=order.c,
        expiresAt=order.expiresAt,
        slaSecs=order.slaSecs,
        rateIn=order.rateIn,
        rateOut=order.rateOut,
        unitsIn=order.unitsIn,
        unitsOut=order.unitsOut,
        gasFee=convert(terms.gas_fee, uint128),
        taskCid=order.taskCid,
    )
    if terms.prepaid:
        log Prepaid(jobId=job_id)
    return row.data


@internal
@view
def terms_of(order: types.Order, owner: address) -> types.Terms:
    """
    @return The terms of a wallet-funded job at today's fees.
    """
    fee_bps: uint256 = 0
    gas_fee: uint256 = 0
    fee_bps, gas_fee = settings.fees()
    return types.Terms(
        owner=owner,
        model_id=order.modelId,
        designated=order.designated,
        sla_secs=convert(order.slaSecs, uint256),
        expires_at=convert(order.expiresAt, uint256),
        rate_in=convert(order.rateIn, uint256),
        rate_out=convert(order.rateOut, uint256),
        units_in=convert(order.unitsIn, uint256),
        units_out=convert(order.unitsOut, uint256),
        fee_bps=fee_bps,
        gas_fee=gas_fee,
        prepaid=False,
    )


@internal
@pure
def id_of(owner: address, c: bytes32) -> bytes32:
    return keccak256(concat(convert(owner, bytes20), c))
