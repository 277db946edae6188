"""Quotes an order, and checks a submission before the relayer pays for it."""

import asyncio

from piecework.node.admission.payloads import Payload, payload_of
from piecework.node.admission.sponsored_gas import require_room
from piecework.node.admission.validated import (
    OpResponse,
    ValidatedOp,
    ValidationContext,
    chain_refused,
)
from piecework.node.app import Node
from piecework.node.errors import ApiError, busy, invalid
from piecework.node.limits import ANYBODY
from piecework.node.relay.calls import Declined
from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.container import BadContainer, commitment_of, require_commitment
from piecework.protocol.ids import job_id_of
from piecework.protocol.jobs import MAX_EXPIRY
from piecework.protocol.keys import signer_of
from piecework.protocol.wire.base import MAX_JSON_INT
from piecework.protocol.wire.orders import (
    Authorization,
    LateRequote,
    PaymentRequired,
    PaymentScheme,
    Posted,
    Probe,
    Quote,
    SignedOrder,
    Submission,
)

# Clients set their longest orders exactly on the limit, by a clock that may run ahead of ours.
EXPIRY_PATIENCE_SECS = 15


async def quote(node: Node, order: SignedOrder) -> PaymentRequired:
    _check_terms(node, order, await node.clock.now())
    _require_owner(order, node.domains.order(order.order, order.task_cid))
    return _payment_required(node, order)


async def draft_post(node: Node, order: Submission, context: ValidationContext) -> ValidatedOp:
    if order.prepaid and order.auth_sig is not None:
        raise invalid("A prepaid order has no auth_sig.", param="auth_sig")
    if not order.prepaid and order.auth_sig is None:
        raise container_without_payment()
    now = await node.clock.now()
    _check_terms(node, order, now)
    if order.job_id not in context.jobs:
        require_room(node, order.owner)
    payload = await payload_of(node, "container", order.owner, order.container, order.container_cid)
    _check_signature(node, order, payload)
    _check_container(order, payload)

    if order.job_id in context.jobs:
        raise chain_refused(Declined("DuplicateJob"))
    _check_payment(node, order)
    if not node.allowances.orders.take(order.owner):
        raise busy("This wallet is past the limit of 1,000 orders a second.", "order_rate")
    if order.expires_at > now + MAX_EXPIRY:
        room = node.limits.early_orders
        with room.place(1, ANYBODY if room.fits(1) else await node.caller(order.owner)):
            await asyncio.sleep(order.expires_at - now - MAX_EXPIRY)

    terms = (*order.order.values, payload.cid.encode())
    return ValidatedOp(
        Operation(
            "post",
            (terms, order.owner, order.signature, order.auth_sig or b""),
            blob=payload.cid,
            job_id=order.job_id,
            payer=order.owner,
            prepaid=order.prepaid,
            escrow=order.amount,
        ),
        on_landed=lambda landed: OpResponse(
            201, Posted(job_id=order.job_id, task_cid=payload.cid, tx_hash=landed.tx_hash)
        ),
        on_declined=lambda declined: _requote_or_refuse(node, order, declined),
        content=payload.content,
        charged_to=order.owner,
    )


def container_without_payment() -> ApiError:
    message = "A container comes with its payment: auth_sig, or prepaid."
    return invalid(message, "container_without_payment", "auth_sig")


def _check_terms(node: Node, order: SignedOrder, now: int) -> None:
    if order.job_id != job_id_of(order.owner, order.c):
        raise invalid("job_id is not keccak256(owner ‖ c).", param="job_id")
    if not now < order.expires_at <= now + MAX_EXPIRY + EXPIRY_PATIENCE_SECS:
        message = f"expires_at must be within {MAX_EXPIRY} s after the chain's time, {now}."
        raise invalid(message, param="expires_at")
    require_market(node, order.model_id, order.sla_secs)
    if _escrow_of(node, order) > MAX_JSON_INT:
        message = "The escrow passes 2^53 - 1 atomic units. Lower the rates or the units."
        raise invalid(message, "cap_overflow")


def require_market(node: Node, model_id: int, sla_secs: int) -> None:
    if sla_secs not in node.catalog.allowed_slas:
        allowed = ", ".join(map(str, sorted(node.catalog.allowed_slas)))
        raise invalid(f"The allowed SLAs are {allowed} s, not {sla_secs}.", param="sla_secs")
    model = node.catalog.models.get(model_id)
    if model is None or not model.enabled:
        raise invalid(f"Model {model_id} is not enabled. See GET /v1/models.", param="model_id")


def _check_signature(node: Node, order: Submission, payload: Payload) -> None:
    if order.prepaid:
        _require_owner(order, node.domains.prepaid_order(order.order, payload.cid, order.amount))
    else:
        _require_owner(order, node.domains.order(order.order, order.task_cid))


def _require_owner(order: SignedOrder, digest: bytes) -> None:
    if signer_of(digest, order.signature) != order.owner:
        message = "The order is not signed by its owner, for this chain and registry."
        raise invalid(message, "invalid_order_signature", "signature")


def _check_container(order: Submission, payload: Payload) -> None:
    try:
        c = payload.uploaded_c or commitment_of(payload.content or b"")
        require_commitment(c, order.c)
    except BadContainer as fault:
        raise invalid(str(fault), fault.code, "container") from None
    if order.task_cid not in (None, payload.cid):
        raise invalid("task_cid is not the container's CID.", "location_mismatch", "task_cid")


def _check_payment(node: Node, order: Submission) -> None:
    if order.amount != _escrow_of(node, order):
        raise ApiError(409, _payment_required(node, order))
    if order.auth_sig is not None:
        digest = node.domains.payment(order.owner, order.job_id, order.amount, order.expires_at)
        if signer_of(digest, order.auth_sig) != order.owner:
            message = "auth_sig is not the owner's authorisation of this amount for this job."
            raise invalid(message, "invalid_payment_signature", "auth_sig")


def _requote_or_refuse(node: Node, order: Submission, declined: Declined) -> ApiError:
    """The fees may have changed while the order was queued."""
    if declined.reason != "DuplicateJob" and order.amount != _escrow_of(node, order):
        return ApiError(409, LateRequote(**dict(_payment_required(node, order))))
    return chain_refused(declined)


def _escrow_of(node: Node, order: SignedOrder) -> int:
    return node.catalog.fees.escrow_for(order.order.cap)


def _payment_required(node: Node, order: SignedOrder) -> PaymentRequired:
    fees, domains, cap = node.catalog.fees, node.domains, order.order.cap
    authorization = Authorization.of(domains, order.job_id, fees.escrow_for(cap), order.expires_at)
    within_its_rates = Probe(**dict(order), max_rate_in=order.rate_in, max_rate_out=order.rate_out)
    return PaymentRequired(
        quote=Quote(
            cap=cap,
            fee_bps=fees.fee_bps,
            fee=fees.fee_on(cap),
            gas_fee=fees.gas_fee,
            amount=authorization.value,
            authorization=authorization,
        ),
        candidates=node.book.candidates(node.catalog, within_its_rates, takes_turn=False),
        accepts=[PaymentScheme(network=f"eip155:{domains.chain_id}")],
    )
