"""Compares the contracts' state at a block with what the logs up to that block gave."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from piecework.chain.errors import ChainUnreachable, DeploymentError
from piecework.chain.logs.reorgs import Forked
from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.reader import read_jobs
from piecework.chain.rpc.blocks import BlockRef, get_header, head_height
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.chain.rpc.retries import with_retries
from piecework.protocol.jobs import Cause, State
from piecework.runtime.tasks import all_of

LONGEST_MINING_SECS = 2.0
# Of each kind of record. The check must end while the endpoint still has the block's state.
THOROUGH_SAMPLE, ROUTINE_SAMPLE = 32, 2
_READS_AT_ONCE = 16
_LOOK_SECS = 0.1


class Expected(NamedTuple):
    """What a contract's view returns if the index is right."""

    contract: Contract
    function: str
    args: tuple[object, ...]
    value: object
    pick: Callable[[Any], object] = lambda result: result
    """Takes from the result the part that `value` is compared with."""


class _Automation(Protocol):
    @property
    def id(self) -> int: ...
    @property
    def revision(self) -> int: ...
    @property
    def runs(self) -> int: ...


def sample(ids: Collection[int], *, thorough: bool) -> list[int]:
    """Return the ids to compare. A thorough check takes the same each time."""
    if thorough:
        return sorted(ids)[-THOROUGH_SAMPLE:]
    return random.sample(list(ids), min(len(ids), ROUTINE_SAMPLE))


def expected_of_automations(
    contracts: Contracts, live_count: int, some_live: Iterable[_Automation]
) -> list[Expected]:
    def progress(row: Sequence[Any]) -> dict[str, object]:
        return {"ended": row[1], "revision": row[4], "runs": row[9]}

    registry = contracts.automation_registry
    expected = [Expected(registry, "queueLength", (), live_count)]
    for job in some_live:
        ours = {"ended": False, "revision": job.revision, "runs": job.runs}
        expected.append(Expected(registry, "getJob", (job.id,), ours, progress))
    return expected


async def difference_at(
    rpc: Rpc,
    contracts: Contracts,
    block: BlockRef,
    expected: Sequence[Expected],
    job_states: Mapping[str, int],
) -> str | None:
    """Return the first difference from the state at `block`, in words.

    Raises ChainError if the endpoint lacks that state, or a reorg has replaced the block.
    """
    compare = partial(_compare, rpc, contracts, block.number, expected, job_states)
    try:
        difference = await lasting_difference(rpc, block.number, compare)
    except DeploymentError:
        raise ChainUnreachable(
            f"The RPC endpoint does not have the contracts' state at block {block.number}."
        ) from None
    if difference and (await get_header(rpc, block.number)).ref != block:
        raise Forked(f"Block {block.number} was replaced while its state was being read.")
    return difference


async def lasting_difference(
    rpc: Rpc, block: int, compare: Callable[[], Awaitable[str | None]]
) -> str | None:
    """Return what `compare` finds in the state at `block`, unless that was the next block's state.

    While anvil mines, it gives the new state at the old head's number. So a difference is looked
    for again once `block` is below the head, or has stayed the head for longer than mining takes.
    """
    if await compare() is None:
        return None
    idle_at = time.monotonic() + LONGEST_MINING_SECS
    while time.monotonic() < idle_at:
        if await head_height(rpc) > block:
            break
        await asyncio.sleep(_LOOK_SECS)
    return await compare()


async def _compare(
    rpc: Rpc,
    contracts: Contracts,
    block: int,
    expected: Sequence[Expected],
    job_states: Mapping[str, int],
) -> str | None:
    # In order, so that a count that differs is named before any of the records that it counts.
    for start in range(0, len(expected), _READS_AT_ONCE):
        some = expected[start : start + _READS_AT_ONCE]
        reads = (partial(e.contract.read, e.function, *e.args, block=block) for e in some)
        for each, result in zip(some, await all_of(map(with_retries, reads)), strict=True):
            if (theirs := each.pick(result)) != each.value:
                view = f"{each.contract.name}.{each.function}({', '.join(map(str, each.args))})"
                return f"{view} is {theirs}, and the logs give {each.value}."

    read = partial(read_jobs, rpc, contracts.job_registry, list(job_states), block)
    for (job_id, ours), row in zip(job_states.items(), await with_retries(read), strict=True):
        # An order expires without a log.
        if ours != (State.OPEN if row.ended_because == Cause.EXPIRED else row.state):
            return f"Job {job_id} has gone further on chain than in the logs."
    return None
