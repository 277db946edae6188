"""Reads a block's events from its bloom filter and receipts, independently of `eth_getLogs`."""

from functools import cache

from piecework.chain.abi.events import Event
from piecework.chain.errors import ChainError, parsing
from piecework.chain.logs.filter import LogFilter
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import RpcCaller
from piecework.chain.rpc.contract import Contract
from piecework.protocol.ids import from_hex, keccak

_BITS = 2048
# A fuller filter matches by chance too often, and its block's receipts run to megabytes.
_FULLEST = _BITS // 3


async def events_by_receipts(rpc: RpcCaller, log_filter: LogFilter, number: int) -> list[Event]:
    """Return a block's events, if its bloom matches and the endpoint serves receipts."""
    header = await get_header(rpc, number)
    if not any(points_to(each, header.bloom) for each in log_filter.contracts):
        return []
    try:
        receipts = await rpc.call("eth_getBlockReceipts", header.hash)
        with parsing("receipts"):
            logs = (log for receipt in receipts or () for log in receipt["logs"])
            return list(filter(None, map(log_filter.decode, logs)))
    except ChainError:
        return []


def points_to(contract: Contract, bloom: int) -> bool:
    """Return whether a bloom filter suggests that the contract logged in its block."""

    def holds(item: str) -> bool:
        return bloom & _bits_of(item) == _bits_of(item)

    is_selective = bloom.bit_count() <= _FULLEST
    return is_selective and holds(contract.address) and any(map(holds, contract.topics))


@cache
def _bits_of(item: str) -> int:
    digest = keccak(from_hex(item))
    return sum({1 << int.from_bytes(digest[at : at + 2]) % _BITS for at in (0, 2, 4)})
