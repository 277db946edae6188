"""Checks a provider's operations. Past the signer, the simulation decides."""

from functools import partial

from piecework.node.admission.payloads import payload_of
from piecework.node.admission.validated import (
    OpResponse,
    ValidatedOp,
    ValidationContext,
    op_refused,
    relayed,
)
from piecework.node.app import Node
from piecework.node.auth.credentials import SessionOwner
from piecework.node.blobs.blob_queries import UNSETTLED
from piecework.node.errors import ApiError, api_error, busy, conflict, invalid, no_session
from piecework.node.market.catalog import ProviderEntry
from piecework.node.relay.calls import Declined, Landed
from piecework.node.relay.outbox_queries import FailReason, Operation
from piecework.protocol.ids import from_hex
from piecework.protocol.jobs import MAX_POSTDATING
from piecework.protocol.keys import signer_of
from piecework.protocol.wire.ops import (
    AsksPublished,
    ClaimOp,
    FailOp,
    PublishAsks,
    RelayedSettle,
    RequestCapacityOp,
    SetIdentityOp,
    SettleOp,
)


async def draft_claim(node: Node, op: ClaimOp, context: ValidationContext) -> ValidatedOp:
    digest = node.domains.claim(op.job_id, op.issued_at)
    provider = _signing_provider(node, context, digest, op.signature)
    # Refusing the hand-backs themselves would leave clients waiting for their refunds.
    if node.allowances.hand_backs.left(provider.id) < 1:
        message = "This provider has handed back too many jobs. Its claims are paused for a while."
        raise api_error(429, "rate_limit_exceeded", message, "too_many_hand_backs")
    return ValidatedOp(Operation("claim", (from_hex(op.job_id), op.issued_at, op.signature)))


async def draft_settle(node: Node, op: SettleOp, context: ValidationContext) -> ValidatedOp:
    payload = await payload_of(node, "result", _session(context).address, op.result, op.result_cid)
    signed_cid = payload.cid if op.signed_location else None
    digest = node.domains.settle(op.job_id, op.completion_tok, signed_cid, op.issued_at)
    provider = _signing_provider(node, context, digest, op.signature)
    if payload.content == b"":
        raise invalid("The result is empty.", "result_required", "result")
    # No limit on the queue stops a settle, and a spent `Settle` signature fits any result.
    job = context.jobs.get(op.job_id)
    if job is not None and job.ended_at is not None and node.follower.status.ready:
        raise op_refused(Declined("NotClaimed"))

    def on_landed(landed: Landed) -> OpResponse:
        return OpResponse(201, RelayedSettle(**dict(relayed(landed).body), result_cid=payload.cid))

    location = payload.cid.encode()
    args = (from_hex(op.job_id), op.completion_tok, location, op.issued_at, op.signature)
    operation = Operation("submitAndSettle", args, blob=payload.cid)
    tally = partial(node.allowances.hand_backs.adjust, provider.id, +1)
    # Whoever sees the signature can send it with any number of results, each a transaction.
    sender = _session(context).address
    charged_to = None if sender == provider.operator else sender
    account = f"{UNSETTLED}{provider.id}:{'others' if charged_to else 'operator'}"
    return ValidatedOp(
        operation,
        on_landed,
        content=payload.content,
        stored_for=sender if payload.content is None else account,
        tally=tally,
        charged_to=charged_to,
    )


async def draft_fail(node: Node, op: FailOp, context: ValidationContext) -> ValidatedOp:
    digest = node.domains.fail(op.job_id, op.issued_at)
    provider = _signing_provider(node, context, digest, op.signature)

    job, reason = context.jobs.get(op.job_id), None
    is_own_job = job is not None and job.provider_id == provider.id and job.ended_at is None
    if is_own_job and _session(context).address == provider.operator:
        reason = FailReason(op.job_id, provider.id, op.fail_code, op.fail_detail)
    operation = Operation("fail", (from_hex(op.job_id), op.issued_at, op.signature))
    tally = partial(node.allowances.hand_backs.adjust, provider.id, -1)
    return ValidatedOp(operation, fail_reason=reason, tally=tally)


async def draft_identity(node: Node, op: SetIdentityOp, context: ValidationContext) -> ValidatedOp:
    digest = node.domains.set_identity(op.box_key, op.evidence, op.issued_at)
    provider = _signing_provider(node, context, digest, op.signature)
    args = (op.box_key, op.evidence, op.issued_at, op.signature)
    operation = Operation("setIdentity", args, subject=provider.operator)
    return ValidatedOp(operation, toll=partial(_toll, node, provider))


async def draft_capacity(
    node: Node, op: RequestCapacityOp, context: ValidationContext
) -> ValidatedOp:
    digest = node.domains.request_capacity(op.n, op.issued_at)
    provider = _signing_provider(node, context, digest, op.signature)
    args = (op.n, op.issued_at, op.signature)
    operation = Operation("requestCapacity", args, subject=provider.operator)
    return ValidatedOp(operation, toll=partial(_toll, node, provider))


async def draft_asks(node: Node, op: PublishAsks, context: ValidationContext) -> ValidatedOp:
    """The contract skips a bad snapshot without a word, so every reason is checked here."""
    snapshot = op.snapshot
    if snapshot.signed_at > await node.clock.now() + MAX_POSTDATING:
        raise invalid("signed_at is more than an hour ahead.", param="snapshot.signed_at")
    digest = node.domains.asks(snapshot.provider_id, snapshot.signed_at, snapshot.asks)
    provider = _signing_provider(node, context, digest, op.signature)
    if provider.id != snapshot.provider_id:
        raise _bad_signer(f"The signer operates provider {provider.id}.", "provider_mismatch")
    if snapshot.signed_at <= provider.asks_signed_at:
        message = f"Sign it later than the last snapshot, of {provider.asks_signed_at}."
        raise conflict(message, "stale_snapshot")

    def on_declined(_: object) -> ApiError:
        if node.catalog.providers[provider.id].asks_signed_at >= snapshot.signed_at:
            return conflict("A newer snapshot reached the chain first.", "superseded")
        message = "The contract skipped the snapshot."
        return api_error(503, "relay_unavailable", message, "publication_skipped")

    line = (snapshot.provider_id, snapshot.signed_at, [ask.values for ask in snapshot.asks])
    return ValidatedOp(
        Operation("setAsks", ([line], [op.signature]), subject=provider.operator),
        lambda landed: OpResponse(200, AsksPublished(**dict(snapshot), tx_hash=landed.tx_hash)),
        on_declined,
        toll=partial(_toll, node, provider),
    )


def _session(context: ValidationContext) -> SessionOwner:
    if context.session is None:
        raise no_session()
    return context.session


def _signing_provider(
    node: Node, context: ValidationContext, digest: bytes, signature: bytes
) -> ProviderEntry:
    session = _session(context)
    signer = signer_of(digest, signature)
    if signer is None:
        raise _bad_signer("The signature is malformed.", "invalid_signature")
    provider = node.catalog.provider_of(signer)
    if provider is None:
        message = "This is not signed by a provider's operator, for this chain and registry."
        raise _bad_signer(message, "not_registered")
    # Anybody can copy an operation from the chain, and each copy is simulated.
    if node.catalog.provider_of(session.address) is None:
        node.limits.rpc_calls.take(1)
    return provider


def _bad_signer(message: str, code: str) -> ApiError:
    return api_error(403, "invalid_op_signature", message, code, "signature")


def _toll(node: Node, provider: ProviderEntry) -> None:
    if not node.allowances.provider_updates.take(provider.id):
        message = "This provider changes its record too often. Try again in ten seconds."
        raise busy(message, "update_rate", retry_after=10)
