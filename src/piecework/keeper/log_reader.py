"""Reads the logs of any number of event triggers, and their uses, in one request."""

from collections.abc import Collection
from dataclasses import replace

from piecework.automation.recent_logs import FoundLog, parse_log, provisional_position
from piecework.chain.errors import ChainUnreachable, RateLimited, RpcError, parsing
from piecework.chain.proofs.blocks import fetch_receipts
from piecework.chain.proofs.logs import ReceiptLog
from piecework.chain.proofs.window import HISTORY_WINDOW
from piecework.chain.registries.event_trigger import MAX_DATA_WORDS
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.conditions import EventLog
from piecework.protocol.ids import to_hex
from piecework.runtime.tasks import all_of

MANY_LOGS = 2_000
# geth refuses a filter with more addresses or topics. One that names none matches all.
_MOST_CRITERIA = 1_000
_HEADERS_AT_ONCE = 16

EventKind = tuple[str, bytes, int]
"""An emitter, a first topic and a number of topics."""


class EventLogReader:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc
        self.span = 64
        """How many blocks to ask for at once, as far as the responses so far show."""

    async def read(self, kinds: Collection[EventKind], first: int, last: int) -> list[FoundLog]:
        """Return the logs of these kinds in a range of blocks, without data that no job sees."""
        span = self.span
        logs = [each for each in await self._ask(kinds, first, last) if kind_of(each.log) in kinds]
        if len(logs) > MANY_LOGS:
            self.span = max(1, min(self.span, (last - first + 1) // 2))
        elif len(logs) < MANY_LOGS // 4 and last - first + 1 >= span == self.span:
            self.span = min(4 * span, HISTORY_WINDOW)

        # Only recent endpoints give a log's time.
        untimed = sorted({each.log.block for each in logs if not each.log.time})
        times: dict[int, int] = {}
        for at in range(0, len(untimed), _HEADERS_AT_ONCE):
            some = (get_header(self._rpc, block) for block in untimed[at : at + _HEADERS_AT_ONCE])
            times |= {header.number: header.timestamp for header in await all_of(some)}
        return [_completed(each, each.log.time or times[each.log.block]) for each in logs]

    async def _ask(self, kinds: Collection[EventKind], first: int, last: int) -> list[FoundLog]:
        query: dict[str, object] = {"fromBlock": hex(first), "toBlock": hex(last)}
        if len(addresses := sorted({kind[0] for kind in kinds})) <= _MOST_CRITERIA:
            query["address"] = addresses
        if len(topics := sorted({to_hex(kind[1]) for kind in kinds})) <= _MOST_CRITERIA:
            query["topics"] = [topics]
        try:
            raw = await self._rpc.call("eth_getLogs", query)
        except RateLimited:
            raise
        except (RpcError, ChainUnreachable):
            if first == last:
                return await self._from_receipts(first)
            middle = (first + last) // 2
            self.span = min(self.span, middle - first + 1)
            return await self._ask(kinds, first, middle) + await self._ask(kinds, middle + 1, last)
        with parsing("logs"):
            return [parse_log(each) for each in raw if not each.get("removed")]

    async def _from_receipts(self, number: int) -> list[FoundLog]:
        """Read a block with more logs than the endpoint returns, as anyone can make one."""
        block = await fetch_receipts(self._rpc, (await get_header(self._rpc, number)).hash)
        return [_found(each) for each in block.logs]


def kind_of(log: EventLog) -> EventKind:
    return log.address, log.topics[0] if log.topics else b"", len(log.topics)


def _found(proved: ReceiptLog) -> FoundLog:
    block, tx_index, _ = proved.position
    position = provisional_position(block, tx_index, proved.index_in_block)
    log = EventLog(proved.emitter, proved.topics, proved.data, block, proved.time, position)
    return FoundLog(log, proved.block_hash, proved.tx_hash, tx_index, proved.index_in_block)


def _completed(found: FoundLog, time: int) -> FoundLog:
    data = found.log.data[: 32 * MAX_DATA_WORDS]
    return replace(found, log=found.log._replace(time=time, data=data))
