"""The routes that publish the escrow key, and release a task's key to its claimant."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from piecework.chain.errors import ChainError
from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.views import JobView
from piecework.chain.rpc.clock import ChainClock
from piecework.keys.wallet import signer_of
from piecework.node.auth.callers import Callers
from piecework.node.db.database import Database
from piecework.node.errors import api_error, conflict, invalid, not_found
from piecework.node.http.bodies import KIB
from piecework.node.http.codec import Codec
from piecework.node.http.openapi import takes
from piecework.node.index_view import IndexView
from piecework.node.key_escrow.keys import Ring
from piecework.node.key_escrow.shared_keys import EscrowKeys
from piecework.node.market import job_queries
from piecework.protocol.container import SealError, commitment_of_wrap, derive_dek, seal
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.protocol.jobs import FRESHNESS, State
from piecework.protocol.signing import Domains
from piecework.protocol.wire.escrow import EscrowKey, KeyEvidence, Released, ReleaseRequest
from piecework.runtime.retry import Backoff

# Some daemons hand a job back on any error, so a failed read of the chain is retried.
_RETRIES, _BACKOFF = 5, Backoff(0.1, 4, factor=4)
_CODES = {"seed_wrap": "bad_container", "ct_hash": "bad_container"}


class _OnChain(NamedTuple):
    job: JobView
    signing_provider: int
    now: int


def routes(
    escrow_keys: EscrowKeys | None,
    database: Database,
    index: IndexView,
    clock: ChainClock,
    contracts: Contracts,
    domains: Domains,
    callers: Callers,
    codec: Codec,
) -> APIRouter:
    router = APIRouter(tags=["open orders"])

    @router.get("/key", response_model=EscrowKey)
    async def get_key() -> Response:
        """Return the key to seal an open order to. The node's operator can read such orders."""
        key = ring().public_key
        body = EscrowKey(
            escrow_public_key=key, issued_at=int(time.time()), evidence=KeyEvidence.of(key)
        )
        return codec.response(body)

    @router.post("/release", response_model=Released, openapi_extra=takes(ReleaseRequest))
    async def release_key(request: Request) -> Response:
        """Give the key of an open order's task to the provider that holds its claim."""
        ring()  # A node without a key says so, whatever the body.
        asked = codec.parse(ReleaseRequest, await callers.read_json(request, 2 * KIB), _CODES)
        digest = domains.release(
            asked.job_id, asked.seed_wrap, asked.ct_hash, asked.response_pubkey, asked.issued_at
        )
        signer = signer_of(digest, asked.signature) or ZERO_ADDRESS
        if index.catalog.provider_of(signer) is not None:
            state = await read_with_retries(asked.job_id, signer)
        else:  # an unknown wallet, or an operator whom the index has yet to see
            async with callers.limits.reading_chain(2):
                state = await read_chain(asked.job_id, signer)
        _require_claimant(asked, state)

        seed = ring().unwrap(asked.seed_wrap)
        if seed is None:
            message = "The task is not sealed to a key of this node."
            raise invalid(message, "unseal_failed", "seed_wrap")
        try:
            # Never the seed, or whoever copied the wrap into an order could read the original.
            sealed = seal(asked.response_pubkey, derive_dek(seed, state.job.owner))
        except SealError as error:
            raise invalid(str(error), param="response_pubkey") from None
        return codec.response(Released(dek_sealed=sealed))

    def ring() -> Ring:
        if escrow_keys is None:
            message = "This node holds no key for open orders. Seal the order to a provider."
            raise api_error(403, "invalid_request_error", message, "escrow_unavailable")
        return escrow_keys.ring

    async def read_with_retries(job_id: str, signer: str) -> _OnChain:
        """Read the chain, retrying while the endpoint may not have seen an indexed claim."""
        for failures in range(_RETRIES):
            indexed = (await database.read(job_queries.by_id, [job_id])).get(job_id)
            with suppress(ChainError):
                state = await read_chain(job_id, signer)
                if (
                    indexed is None
                    or indexed.state != State.CLAIMED
                    or state.job.state != State.OPEN
                ):
                    return state
            await asyncio.sleep(_BACKOFF.delay(failures + 1))
        return await read_chain(job_id, signer)

    async def read_chain(job_id: str, signer: str) -> _OnChain:
        row, signing_provider, now = await asyncio.gather(
            contracts.job_registry.read("getJob", job_id),
            contracts.provider_registry.read("idOf", signer),
            clock.now(),
        )
        return _OnChain(JobView(*row), signing_provider, now)

    return router


def _require_claimant(asked: ReleaseRequest, state: _OnChain) -> None:
    job, signing_provider, chain_now = state
    # No contract checks this date, so signers differ on whose clock it follows.
    if all(abs(asked.issued_at - now) > FRESHNESS for now in (chain_now, time.time())):
        message = f"issued_at must be within {FRESHNESS} s of the chain's time, {chain_now}."
        raise invalid(message, "stale_issued_at", "issued_at")
    if not job.found:
        raise not_found(f"There is no job {asked.job_id} on this chain.", "no_claim")
    if job.state != State.CLAIMED:
        raise conflict("A task's key is released only while its job is claimed.", "not_claimed")
    if commitment_of_wrap(asked.seed_wrap, asked.ct_hash) != job.c:
        raise invalid("seed_wrap and ct_hash are not those of this job.", "wrap_mismatch")
    if signing_provider != job.provider_id:
        message = f"This is not signed by the operator of provider {job.provider_id}, the claimant."
        raise api_error(403, "authentication_error", message, "wrong_wallet", "signature")
