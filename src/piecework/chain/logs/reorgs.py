"""Detects a reorg of blocks that were applied, and finds the checkpoint to roll back to."""

from piecework.chain.errors import ChainError
from piecework.chain.rpc.blocks import BlockRef, find_header
from piecework.chain.rpc.client import Rpc


class Forked(ChainError):
    """The responses to one fetch did not all come from the same fork."""


async def is_orphaned(rpc: Rpc, cursor: BlockRef, head: BlockRef, may_rewind: bool) -> bool:
    """Return whether the head replaces `cursor`. Under a higher head, `LogReader` finds out."""
    if head.number >= cursor.number:
        return head.number == cursor.number and head != cursor
    # A development chain can be reverted to a snapshot, and then has lost our block.
    return may_rewind and await rpc.call("eth_getBlockByHash", cursor.hash, False) is None


async def common_ancestor(rpc: Rpc, checkpoints: list[BlockRef]) -> BlockRef | None:
    """Return the first of `checkpoints`, newest first, that is still on the chain."""
    for checkpoint in checkpoints:
        # A block that is merely missing may be on its way: only another hash is a reorg.
        if (header := await find_header(rpc, checkpoint.number)) is None:
            raise Forked(f"The RPC endpoint no longer has block {checkpoint.number}.")
        if header.hash == checkpoint.hash:
            return checkpoint
    return None
