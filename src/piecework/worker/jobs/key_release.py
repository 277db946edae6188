"""Gets an open order's task key from the node's key escrow, once the job is claimed."""

import asyncio
from collections.abc import Awaitable, Callable

from nacl.public import PrivateKey
from nacl.secret import SecretBox

from piecework.nodeapi import NodeClient, NodeError, is_transient
from piecework.protocol.container import HEADER_SIZE, SealError, unseal, wrap_of
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import keccak
from piecework.protocol.wire.escrow import Released, ReleaseRequest
from piecework.runtime.retry import Backoff
from piecework.worker.jobs.containers import Unservable, offload

# We have seen our claim on chain. So the node's endpoint is behind ours, or a reorg has taken the
# claim away until it is mined again, or the job has ended.
_CLAIM_UNSEEN = ("no_claim", "not_claimed")


async def released_key(
    node: NodeClient, job_id: str, container: bytes, has_ended: Callable[[str], Awaitable[bool]]
) -> bytes:
    """Return the task's key, retrying through outages and reorgs until the caller times out."""
    response_key = PrivateKey.generate()
    public_key, seed_wrap = bytes(response_key.public_key), wrap_of(container)
    ct_hash = await offload(container, lambda: keccak(container[HEADER_SIZE:]))
    delays = Backoff().delays()
    while True:
        issued_at = node.now()
        digest = node.domains.release(job_id, seed_wrap, ct_hash, public_key, issued_at)
        request = ReleaseRequest(
            job_id=job_id,
            seed_wrap=seed_wrap,
            ct_hash=ct_hash,
            response_pubkey=public_key,
            issued_at=issued_at,
            signature=node.wallet.sign(digest),
        )
        try:
            released = await node.call("POST", "/release", Released, body=request)
            key = unseal(response_key, released.dek_sealed)
            if len(key) != SecretBox.KEY_SIZE:
                raise SealError("The node released something that is not a key.")
            return key
        except PieceworkError as error:
            is_unseen = isinstance(error, NodeError) and error.code in _CLAIM_UNSEEN
            if not (is_transient(error) or (is_unseen and not await has_ended(job_id))):
                raise Unservable("key_not_released", str(error)) from None
        await asyncio.sleep(next(delays))
