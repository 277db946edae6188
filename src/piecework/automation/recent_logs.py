"""Finds the recent logs of an event trigger, with a bounded number of requests."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from piecework.chain.errors import ChainUnreachable, RateLimited, RpcError, parsing
from piecework.chain.proofs.logs import LogPosition
from piecework.chain.rpc.blocks import BlockHeader, finalized_height, get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.chain.tx.policy import Policy
from piecework.conditions import EventFilter, EventLog
from piecework.protocol.ids import from_hex, to_hex

MOST_LOGS = 5_000
MOST_REQUESTS = 64
_FIRST_SPAN = 16
_PAST_ANY_RECEIPT = 2**31


@dataclass(frozen=True, slots=True)
class FoundLog:
    """A log as `eth_getLogs` gives it. Its index in its receipt takes another request."""

    log: EventLog
    block_hash: str
    tx_hash: str
    tx_index: int
    index_in_block: int


async def final_block(rpc: Rpc, head: int, policy: Policy, development: bool) -> int:
    """Return the newest block whose logs may be signed."""
    final = head if development else await finalized_height(rpc)
    if final is None:
        final = head - policy.final_depth
    return min(final, head + 1 - (policy.confirmations or 1))


def provisional_position(block: int, tx_index: int, index_in_block: int) -> int:
    """Return a position to evaluate a log at before its receipt is known. No other log has it."""
    return LogPosition(block, tx_index, _PAST_ANY_RECEIPT + index_in_block).packed


def parse_log(raw: Any) -> FoundLog:
    """Parse a log from `eth_getLogs`. Its time is zero if the endpoint does not give that."""
    block, tx_index, index = (
        int(raw[name], 16) for name in ("blockNumber", "transactionIndex", "logIndex")
    )
    topics, time = tuple(map(from_hex, raw["topics"])), int(raw.get("blockTimestamp") or "0", 16)
    position = provisional_position(block, tx_index, index)
    log = EventLog(raw["address"].lower(), topics, from_hex(raw["data"]), block, time, position)
    return FoundLog(log, str(raw["blockHash"]), str(raw["transactionHash"]), tx_index, index)


@dataclass(repr=False)
class LogSearch:
    """One search, from `head` backwards. It stops early on a busy event or a strict endpoint."""

    rpc: Rpc
    head: BlockHeader
    event: EventFilter

    def __post_init__(self) -> None:
        self._times = {self.head.number: self.head.timestamp}
        self._first_logs: dict[str, int] = {}
        self._requests = 0
        self._ranges: list[tuple[int, int]] = []

    async def logs(self, blocks: int, since: int = 0) -> list[FoundLog]:
        """Return those of the last `blocks` blocks that are later than `since`, oldest first."""
        found: list[FoundLog] = []
        last, span, oldest = self.head.number, _FIRST_SPAN, max(0, self.head.number - blocks + 1)
        while last >= oldest and len(found) < MOST_LOGS and self._requests < MOST_REQUESTS:
            first = max(oldest, last - span + 1)
            try:
                raw = await self._get(self.event.emitter, [to_hex(self.event.topic)], first, last)
            except (RpcError, ChainUnreachable) as error:
                if first == last or isinstance(error, RateLimited):
                    raise
                span = (last - first + 1) // 4 or 1
                continue
            self._ranges.append((first, last))
            found += filter(None, [await self._parse(each) for each in reversed(raw[-MOST_LOGS:])])
            if await self._time_of(first) <= since:
                break
            # A span grows only while its answer stays small.
            last, span = first - 1, span * (4 if 4 * len(raw) < MOST_LOGS else 1)
        wanted = (each for each in found[:MOST_LOGS] if each.log.time > since)
        return [each for each in wanted if self.event.matches(each.log)][::-1]

    async def used(self, trigger: Contract, job_id: int, logs: list[FoundLog]) -> set[FoundLog]:
        """Return those of `logs` that have run the job."""
        topics, positions = [trigger.topic("Used"), to_hex(job_id.to_bytes(32))], set()
        for first, last in self._ranges if logs else ():
            raw = await self._get(trigger.address, topics, first, last)
            with parsing("a log"):
                positions |= {LogPosition.unpack(int(each["data"], 16)) for each in raw}
        used_in = Counter(position[:2] for position in positions)
        logs_in = Counter((each.log.block, each.tx_index) for each in logs)
        used = set()
        for each in logs:
            tx = (each.log.block, each.tx_index)
            # Only a transaction with some logs used, and some not, needs its receipt.
            if used_in[tx] >= logs_in[tx] or (
                used_in[tx] and await self._position(each) in positions
            ):
                used.add(each)
        return used

    async def _position(self, found: FoundLog) -> LogPosition:
        if found.tx_hash not in self._first_logs:
            receipt = await self.rpc.call("eth_getTransactionReceipt", found.tx_hash)
            with parsing("a receipt"):
                self._first_logs[found.tx_hash] = int(receipt["logs"][0]["logIndex"], 16)
        index = found.index_in_block - self._first_logs[found.tx_hash]
        return LogPosition(found.log.block, found.tx_index, index)

    async def _get(self, address: str, topics: list[str], first: int, last: int) -> list[Any]:
        self._requests += 1
        query = {
            "address": address,
            "topics": topics,
            "fromBlock": hex(first),
            "toBlock": hex(last),
        }
        return list(await self.rpc.call("eth_getLogs", query))

    async def _parse(self, raw: Any) -> FoundLog | None:
        """Return the log, or None if its time would take one request too many."""
        with parsing("a log"):
            found = parse_log(raw)
        block = found.log.block
        if found.log.time:
            self._times[block] = found.log.time
        if block not in self._times and self._requests >= MOST_REQUESTS:
            return None
        return replace(found, log=found.log._replace(time=await self._time_of(block)))

    async def _time_of(self, block: int) -> int:
        if block not in self._times:
            self._requests += 1
            self._times[block] = (await get_header(self.rpc, block)).timestamp
        return self._times[block]
