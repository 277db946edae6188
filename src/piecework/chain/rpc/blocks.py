"""Block headers."""

from dataclasses import dataclass
from typing import NamedTuple

from piecework.chain.errors import ChainUnreachable, RpcError, parsing
from piecework.chain.rpc.client import RpcCaller


class BlockRef(NamedTuple):
    number: int
    hash: str


@dataclass(frozen=True, slots=True)
class BlockHeader:
    number: int
    hash: str
    parent_hash: str
    timestamp: int
    gas_limit: int
    base_fee: int
    bloom: int
    """The filter over the addresses and topics of the block's logs."""
    parent_chain_block: int | None = None
    """On Nitro, the parent chain's height, which contracts see as `block.number`."""

    @property
    def ref(self) -> BlockRef:
        return BlockRef(self.number, self.hash)


async def find_header(rpc: RpcCaller, block: int | str) -> BlockHeader | None:
    """Return the header at a height or a tag, or None if the endpoint has no such block."""
    tag = hex(block) if isinstance(block, int) else block
    fields = await rpc.call("eth_getBlockByNumber", tag, False)
    if fields is None:
        return None
    with parsing("a block"):
        return BlockHeader(
            number=int(fields["number"], 16),
            hash=fields["hash"],
            parent_hash=fields["parentHash"],
            timestamp=int(fields["timestamp"], 16),
            gas_limit=int(fields["gasLimit"], 16),
            base_fee=int(fields.get("baseFeePerGas") or "0", 16),
            bloom=int(fields.get("logsBloom") or "0", 16),
            parent_chain_block=int(l1, 16) if (l1 := fields.get("l1BlockNumber")) else None,
        )


async def get_header(rpc: RpcCaller, block: int | str = "latest") -> BlockHeader:
    """Return the header of a block that is known to exist."""
    header = await find_header(rpc, block)
    if header is None:
        raise ChainUnreachable(f"The chain's RPC endpoint does not have block {block} yet.")
    return header


async def is_canonical(rpc: RpcCaller, block: BlockRef) -> bool:
    header = await find_header(rpc, block.number)
    return header is not None and header.ref == block


async def head_height(rpc: RpcCaller) -> int:
    return int(await rpc.call("eth_blockNumber"), 16)


async def finalized_height(rpc: RpcCaller) -> int | None:
    """Return the finalized block's number, or None if the endpoint does not report one."""
    try:
        finalized = await find_header(rpc, "finalized")
    except RpcError:
        return None
    return None if finalized is None else finalized.number
