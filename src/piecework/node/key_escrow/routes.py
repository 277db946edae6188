"""Open orders: the key that they are sealed to, and its release to their claimants."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from piecework.chain.rpc.client import ChainError
from piecework.node.app import Node
from piecework.node.errors import api_error, conflict, invalid, not_found
from piecework.node.http.openapi import takes
from piecework.node.http.requests import KIB, AnyNode, json_object, parse
from piecework.node.http.responses import answer
from piecework.node.key_escrow.keys import Keys
from piecework.node.market import job_queries
from piecework.protocol.container import SealError, commitment_of_wrap, derive_dek, seal
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.protocol.jobs import FRESHNESS, State
from piecework.protocol.keys import signer_of
from piecework.protocol.wire.escrow import EscrowKey, KeyEvidence, Released, ReleaseRequest

router = APIRouter(tags=["open orders"])

# Some daemons hand a job back on any refusal, so an endpoint that falters is asked again.
_PAUSES = (0.1, 0.4, 1.5, 3, 5)
_CODES = {"seed_wrap": "bad_container", "ct_hash": "bad_container"}


class _OnChain(NamedTuple):
    found: bool
    owner: str
    c: bytes
    state: int
    claimant: int
    signing_provider: int
    now: int


@router.get("/key", response_model=EscrowKey)
async def get_key(node: AnyNode) -> Response:
    """The key to seal an open order to. The node's operator can read whatever is sealed to it."""
    key = _keys_of(node).public_key
    body = EscrowKey(
        escrow_public_key=key, issued_at=int(time.time()), evidence=KeyEvidence.of(key)
    )
    return answer(node, body)


@router.post("/release", response_model=Released, openapi_extra=takes(ReleaseRequest))
async def release_key(node: AnyNode, request: Request) -> Response:
    """Give the key of an open order's task to the provider that holds its claim."""
    keys = _keys_of(node)
    asked = parse(ReleaseRequest, await json_object(request, 2 * KIB), node, _CODES)
    digest = node.domains.release(
        asked.job_id, asked.seed_wrap, asked.ct_hash, asked.response_pubkey, asked.issued_at
    )
    signer = signer_of(digest, asked.signature) or ZERO_ADDRESS
    if node.catalog.provider_of(signer) is not None:
        job = await _read_patiently(node, asked.job_id, signer)
    else:  # a stranger, or an operator whom the index has yet to see
        async with node.limits.reading_chain(2):
            job = await _read(node, asked.job_id, signer)
    _require_claimant(asked, job)

    seed = keys.unwrap(asked.seed_wrap)
    if seed is None:
        message = "The task is not sealed to a key of this node."
        raise invalid(message, "unseal_failed", "seed_wrap")
    try:
        # Never the seed: with it, whoever copied the wrap into an order could read the original.
        sealed = seal(asked.response_pubkey, derive_dek(seed, job.owner))
    except SealError as error:
        raise invalid(str(error), param="response_pubkey") from None
    return answer(node, Released(dek_sealed=sealed))


def _keys_of(node: Node) -> Keys:
    if node.escrow_keys is None:
        message = "This node holds no key for open orders. Seal the order to a provider."
        raise api_error(403, "invalid_request_error", message, "escrow_unavailable")
    return node.escrow_keys


def _require_claimant(asked: ReleaseRequest, job: _OnChain) -> None:
    # No contract checks this date, so signers differ on whose clock it follows.
    if all(abs(asked.issued_at - now) > FRESHNESS for now in (job.now, time.time())):
        message = f"issued_at must be within {FRESHNESS} s of the chain's time, {job.now}."
        raise invalid(message, "stale_issued_at", "issued_at")
    if not job.found:
        raise not_found(f"There is no job {asked.job_id} on this chain.", "no_claim")
    if job.state != State.CLAIMED:
        raise conflict("A task's key is released only while its job is claimed.", "not_claimed")
    if commitment_of_wrap(asked.seed_wrap, asked.ct_hash) != job.c:
        raise invalid("seed_wrap and ct_hash are not those of this job.", "wrap_mismatch")
    if job.signing_provider != job.claimant:
        message = f"This is not signed by the operator of provider {job.claimant}, the claimant."
        raise api_error(403, "authentication_error", message, "wrong_wallet", "signature")


async def _read_patiently(node: Node, job_id: str, signer: str) -> _OnChain:
    """The chain decides. The index only tells when an endpoint may not have seen the claim yet."""
    for pause in _PAUSES:
        indexed = (await node.database.read(job_queries.by_id, [job_id])).get(job_id)
        with suppress(ChainError):
            job = await _read(node, job_id, signer)
            if indexed is None or indexed.state != State.CLAIMED or job.state != State.OPEN:
                return job
        await asyncio.sleep(pause)
    return await _read(node, job_id, signer)


async def _read(node: Node, job_id: str, signer: str) -> _OnChain:
    row, signing_provider, now = await asyncio.gather(
        node.contracts.job_registry.read("getJob", job_id),
        node.contracts.provider_registry.read("idOf", signer),
        node.clock.now(),
    )
    found, _, owner, c, state, _, claimant = row[:7]
    return _OnChain(found, owner, c, state, claimant, signing_provider, now)
