"""Compute jobs as the registry holds them, many in one request."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from piecework.chain.abi.codec import Codec
from piecework.chain.deployment import DeploymentError
from piecework.chain.registries.contracts import Contract, creation
from piecework.chain.rpc.client import ChainError, RateLimited, Reverted, Rpc
from piecework.chain.rpc.confirmations import Confirmations
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.runtime.tasks import all_of

MAX_ROWS = 64

_ROWS = Codec([{"name": "rows", "type": "bytes[]"}])


async def read_rows(
    rpc: Rpc, registry: Contract, job_ids: Sequence[str], block: int | None = None
) -> list[tuple[Any, ...]]:
    """What `getJob` returns in `block` or the latest, for each of up to `MAX_ROWS` jobs."""
    tag = "latest" if block is None else hex(block)
    rows = await _by_lens(rpc, registry, job_ids, tag) if len(job_ids) > 1 else ()
    if len(rows) == len(job_ids):
        return [registry.decode_result("getJob", row) for row in rows]
    # One goes first, so that an endpoint that is down is not sent all the others.
    read = partial(registry.read, "getJob", block=tag)
    first = await all_of(map(read, job_ids[:1]))
    return first + await all_of(map(read, job_ids[1:]))


async def read_confirmed_rows(
    rpc: Rpc, registry: Contract, depth: Confirmations, job_ids: Sequence[str]
) -> list[tuple[Any, ...] | None]:
    """The same in the newest confirmed block, or None if the registry is younger than that."""
    try:
        return [*await read_rows(rpc, registry, job_ids, await depth.height())]
    except DeploymentError:
        return [None] * len(job_ids)


async def _by_lens(
    rpc: Rpc, registry: Contract, job_ids: Sequence[str], tag: str
) -> Sequence[bytes]:
    """Nothing if the endpoint will not run the lens or pass on its answer, for whatever limit."""
    lens = creation("JobLens", registry.address, job_ids)
    try:
        await rpc.call("eth_call", lens.as_request(ZERO_ADDRESS), tag)
    except Reverted as answer:
        with suppress(ValueError):
            rows: Sequence[bytes] = _ROWS.decode(answer.data)[0]
            return rows
    except RateLimited:
        raise
    except ChainError:
        pass
    return ()
