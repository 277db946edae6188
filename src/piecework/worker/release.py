"""Getting the key of an open order's task from the node, once the job is claimed."""

import asyncio

from nacl.public import PrivateKey
from nacl.secret import SecretBox

from piecework.link import NodeError, NodeLink, backoff, is_transient
from piecework.protocol.container import HEADER_SIZE, SealError, unseal, wrap_of
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import keccak
from piecework.protocol.wire.escrow import Released, ReleaseRequest
from piecework.worker.tasks import Unservable, by_size

# We have seen our claim on chain, so these mean that the node's endpoint is behind ours.
_BEHIND = ("no_claim", "not_claimed")
_PATIENCE_WHEN_BEHIND = 8


async def released_key(link: NodeLink, job_id: str, container: bytes) -> bytes:
    """Rides out an outage for as long as the caller's time limit lets it."""
    response_key = PrivateKey.generate()
    public_key, seed_wrap = bytes(response_key.public_key), wrap_of(container)
    ct_hash = await by_size(container, lambda: keccak(container[HEADER_SIZE:]))
    pauses, behind = backoff(), 0
    while True:
        issued_at = link.now()
        digest = link.domains.release(job_id, seed_wrap, ct_hash, public_key, issued_at)
        request = ReleaseRequest(
            job_id=job_id,
            seed_wrap=seed_wrap,
            ct_hash=ct_hash,
            response_pubkey=public_key,
            issued_at=issued_at,
            signature=link.wallet.sign(digest),
        )
        try:
            released = await link.call("POST", "/release", Released, body=request)
            key = unseal(response_key, released.dek_sealed)
            if len(key) != SecretBox.KEY_SIZE:
                raise SealError("The node released something that is not a key.")
            return key
        except PieceworkError as error:
            lags = isinstance(error, NodeError) and error.code in _BEHIND
            behind += lags
            if not (is_transient(error) or (lags and behind < _PATIENCE_WHEN_BEHIND)):
                raise Unservable("key_not_released", str(error)) from None
        await asyncio.sleep(next(pauses))
