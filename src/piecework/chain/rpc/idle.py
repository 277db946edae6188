"""Tells an idle chain from a stuck endpoint, where blocks are made only for transactions."""

from piecework.chain.errors import RpcError
from piecework.chain.rpc.blocks import BlockHeader, find_header
from piecework.chain.rpc.client import RpcCaller

# A chain that has made this many blocks within as many seconds is taken never to be idle.
BUSY_BLOCKS = 86_400


def makes_blocks_on_demand(head: BlockHeader) -> bool:
    """Return whether the chain runs Nitro, whose sequencer makes no empty blocks."""
    return head.parent_chain_block is not None


async def is_idle(rpc: RpcCaller, head: BlockHeader) -> bool:
    """Return whether a head that stands still is explained by a lack of transactions."""
    return makes_blocks_on_demand(head) and not (await is_syncing(rpc) or await is_busy(rpc, head))


async def is_syncing(rpc: RpcCaller) -> bool:
    """Return whether the endpoint says that it is behind. Not all providers serve the method."""
    try:
        return bool(await rpc.call("eth_syncing"))
    except RpcError:
        return False


async def is_busy(rpc: RpcCaller, head: BlockHeader) -> bool:
    """Return whether the chain made a block a second, or more, for hours up to `head`."""
    if head.number < BUSY_BLOCKS:
        return False
    try:
        earlier = await find_header(rpc, head.number - BUSY_BLOCKS)
    except RpcError:
        return False
    return earlier is not None and head.timestamp - earlier.timestamp <= BUSY_BLOCKS
