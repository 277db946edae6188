"""A decoded log, and the decoding of a contract's events."""

from binascii import a2b_hex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from piecework.chain.abi.artifacts import abi_of
from piecework.chain.abi.codec import AbiCodec, AbiEntry, signature_hash
from piecework.protocol.ids import to_hex

Log = Mapping[str, Any]


@dataclass(slots=True)  # A frozen one takes four times as long to make.
class Event:
    name: str
    args: dict[str, Any]
    address: str
    block: int
    block_hash: str
    log_index: int
    tx_hash: str
    timestamp: int
    """The block's time. The follower always fills it in; a bare log may leave it 0."""


class EventAbi:
    def __init__(self, entry: AbiEntry) -> None:
        self.name: str = entry["name"]
        indexed = [each for each in entry["inputs"] if each["indexed"]]
        others = [each for each in entry["inputs"] if not each["indexed"]]
        self._codec = AbiCodec(indexed + others, topics=len(indexed))

    def decode(self, log: Log, address: str) -> Event:
        words = "".join([part[2:] for part in (*log["topics"][1:], log["data"])])
        args = dict(zip(self._codec.names, self._codec.decode(a2b_hex(words)), strict=True))
        block, log_index = int(log["blockNumber"], 16), int(log["logIndex"], 16)
        block_hash, tx_hash = log["blockHash"], log["transactionHash"]
        timestamp = int(log.get("blockTimestamp") or "0", 16)
        return Event(self.name, args, address, block, block_hash, log_index, tx_hash, timestamp)


@cache
def events_of(contract: str) -> dict[str, EventAbi]:
    """Return a contract's events by their first topic."""
    entries = (entry for entry in abi_of(contract) if entry["type"] == "event")
    return {to_hex(signature_hash(entry)): EventAbi(entry) for entry in entries}
