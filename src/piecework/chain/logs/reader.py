"""Fetches the events of a range of blocks, all from one fork."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from piecework.chain.abi.events import Event
from piecework.chain.errors import ChainError, ChainUnreachable, RateLimited, RpcError, parsing
from piecework.chain.logs.checksums import fullest
from piecework.chain.logs.filter import LogFilter
from piecework.chain.logs.reorgs import Forked
from piecework.chain.rpc.blocks import BlockHeader, BlockRef, get_header
from piecework.chain.rpc.client import Rpc, RpcCaller
from piecework.runtime.tasks import all_of

FIRST_SPAN = 64
_WIDEST_SPAN = 10_000
# A span narrows to about this many logs. More would hold up the event loop and fill the memory.
MAX_LOGS_PER_REQUEST = 4_000
# Deeper than this, a log's block is not fetched just to compare its hash.
_FORK_DEPTH = 256
_MOST_RECOVERED = 20_000


class RangeRejected(ChainError):
    """The endpoint rejected a block range. The next one will be narrower."""


class _Run(NamedTuple):
    """Events that are yet to be checked against the chain, and the header read before them."""

    first: int
    upto: BlockHeader
    events: list[Event]


class LogReader:
    def __init__(self, rpc: RpcCaller, log_filter: LogFilter) -> None:
        self._rpc = rpc
        self._filter = log_filter
        self._addresses = log_filter.addresses
        self._ahead: _Run | None = None
        self._recovered: list[Event] = []
        self._second: tuple[RpcCaller, range] | None = None
        self.span = FIRST_SPAN

    def add(self, events: list[Event]) -> None:
        """Keep events that were found another way, and that this endpoint may leave out again."""
        self._ahead = None
        earlier = self._recovered if len(self._recovered) <= _MOST_RECOVERED else []
        self._recovered = fullest(earlier, events)

    def also_ask(self, source: RpcCaller, blocks: range) -> None:
        """Read `blocks` from `source` too, when it has more events than memory can hold."""
        self._second = (source, blocks)

    def forget_added(self) -> None:
        self._ahead, self._recovered, self._second = None, [], None

    async def next_events(
        self, cursor: BlockRef | None, first: int, head: BlockHeader
    ) -> tuple[list[Event], BlockHeader]:
        """Return one request's worth of events from block `first` on, and where they end."""
        run, self._ahead = self._ahead, None
        if run is None or run.first != first or run.upto.number > head.number:
            run = await self._read(first, head)
        _, upto, events = run
        last = upto.number
        if first == last:
            if cursor is not None and upto.parent_hash != cursor.hash:
                raise Forked(f"Block {last} does not follow the last block that was read.")
            return _stamped(events, {last: upto}), upto

        ends = [upto.ref] if cursor is None else [cursor, upto.ref]
        hashed = {end.number for end in ends}
        hashed |= {event.block for event in events if head.number - event.block < _FORK_DEPTH}
        numbers = _headers_to_read(hashed, {e.block for e in events if not e.timestamp})
        # Read after the logs: if both ends still stand, the chain did not change under them.
        try:
            found = await all_of(get_header(self._rpc, number) for number in numbers)
        except ChainError:
            # An endpoint that drops some requests might never serve this many in a row.
            self.span = (last - first + 1) // 2
            raise
        headers = {header.number: header for header in found}
        hashes = _hashes_in(headers)
        if any(hashes[end.number] != end.hash for end in ends):
            raise Forked(f"The chain changed while blocks {first} to {last} were being read.")
        return _stamped(events, headers), upto

    async def read_ahead(self, first: int, head: BlockHeader) -> None:
        """Fetch the range that `next_events` will be asked for. That call reports any fault."""
        if first < head.number and self.span > 1:
            with suppress(ChainError):
                self._ahead = await self._read(first, head)

    async def _read(self, first: int, head: BlockHeader) -> _Run:
        last = min(head.number, first + self.span - 1)
        upto = head if last == head.number else await get_header(self._rpc, last)
        if first == last:
            # By hash: a node that lacks the block fails, where a range would come back empty.
            return _Run(first, upto, await self._fetch({"blockHash": upto.hash}, first, last))
        return _Run(first, upto, await self.in_range(first, last))

    async def is_quiet_from(self, first: int) -> bool:
        """Return whether one request finds no logs from `first` on. Its fork is not checked."""
        query = {"fromBlock": hex(first), "toBlock": "latest", "address": self._addresses}
        try:
            return bool(await self._rpc.call("eth_getLogs", query) == [])
        except RateLimited:
            raise
        except ChainError:
            return False

    async def in_range(self, first: int, last: int) -> list[Event]:
        return await self._fetch({"fromBlock": hex(first), "toBlock": hex(last)}, first, last)

    async def _fetch(self, blocks: dict[str, str], first: int, last: int) -> list[Event]:
        size, query = last - first + 1, {**blocks, "address": self._addresses}
        try:
            logs = await self._get_logs(query, size)
            more = await self._get_logs_from_second(query, first, last)
        except RateLimited:
            raise
        except (RpcError, ChainUnreachable) as error:
            # Neither codes nor wordings can be relied on, and too wide a range may just time out.
            if size == 1:
                raise ChainError(f"The logs of block {first} cannot be read. {error}") from None
            self.span = size // 2
            raise RangeRejected(str(error)) from None
        if not isinstance(logs, list):
            raise ChainError(f"The RPC endpoint gave no list of logs for block {first}.")
        if len(logs) > MAX_LOGS_PER_REQUEST:
            self.span = max(1, size * MAX_LOGS_PER_REQUEST // len(logs))
        elif size >= self.span:
            self.span = min(_WIDEST_SPAN, self.span * 5 // 4 + 1)

        with parsing("logs"):
            if any(log.get("removed") for log in (*logs, *more)):
                raise Forked(f"Blocks {first} to {last} came with logs that a reorg has removed.")
            readings = [list(filter(None, map(self._filter.decode, x))) for x in (logs, more)]
        added = (event for event in self._recovered if first <= event.block <= last)
        return [event for event in fullest(*readings, added) if first <= event.block <= last]

    async def _get_logs(self, query: Mapping[str, object], size: int) -> object:
        try:
            return await self._rpc.call("eth_getLogs", query)
        except RpcError:
            # One block cannot be split, but another endpoint may have wider limits.
            if size > 1 or not isinstance(self._rpc, Rpc) or not (spare := self._rpc.spare()):
                raise
        return await spare.call("eth_getLogs", query)

    async def _get_logs_from_second(
        self, query: Mapping[str, object], first: int, last: int
    ) -> Any:
        if self._second is None:
            return []
        source, blocks = self._second
        if last < blocks.start or first >= blocks.stop:
            return []
        try:
            return await source.call("eth_getLogs", query)
        except ChainError:
            if first < last:
                raise
        self._second = None
        return []


def _headers_to_read(for_hashes: set[int], for_times: set[int]) -> set[int]:
    """Return the headers to fetch. Each gives its parent's hash too, which halves them."""
    numbers = set(for_times)
    for number in sorted(for_hashes, reverse=True):
        if number + 1 not in numbers:
            numbers.add(number)
    return numbers


def _hashes_in(headers: dict[int, BlockHeader]) -> dict[int, str]:
    parents = {number - 1: header.parent_hash for number, header in headers.items()}
    return parents | {number: header.hash for number, header in headers.items()}


def _stamped(events: list[Event], headers: dict[int, BlockHeader]) -> list[Event]:
    """Return the events with their blocks' times, provided that they are from those blocks."""
    hashes = _hashes_in(headers)
    for event in events:
        if hashes.get(event.block, event.block_hash) != event.block_hash:
            raise Forked(f"The logs of block {event.block} came from another fork.")
        if event.block in headers:
            event.timestamp = headers[event.block].timestamp
    return events
