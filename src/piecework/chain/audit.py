"""Noticing logs that an endpoint left out without an error, by asking again a little later."""

from collections import deque
from dataclasses import dataclass

from piecework.chain.contracts import Event
from piecework.chain.logs import LogReader


@dataclass(slots=True)
class _Reading:
    first: int
    last: int
    places: set[tuple[int, int]]
    read_at: float


class Audit:
    def __init__(self, reader: LogReader, after: float) -> None:
        self._reader = reader
        self._after = after
        self._readings: deque[_Reading] = deque()

    def note(self, first: int, last: int, events: list[Event], now: float) -> None:
        places = {(event.block, event.log_index) for event in events}
        self._readings.append(_Reading(first, last, places, now))

    def drop_from(self, block: int) -> None:
        while self._readings and self._readings[-1].first >= block:
            self._readings.pop()
        if self._readings:
            self._readings[-1].last = min(self._readings[-1].last, block - 1)

    async def first_missed_block(self, now: float) -> int | None:
        """Read again what is old enough, in one request. Returns a block that has more logs now."""
        # Waiting for twice the age lets one request cover many readings.
        if not self._readings or now - self._readings[0].read_at < 2 * self._after:
            return None
        ripe = [each for each in self._readings if now - each.read_at >= self._after]
        first = ripe[0].first
        last = min(ripe[-1].last, first + self._reader.span - 1)
        seen = set().union(*(each.places for each in ripe))
        for event in await self._reader.in_range(first, last):
            if (event.block, event.log_index) not in seen:
                return event.block

        while self._readings and self._readings[0].last <= last:
            self._readings.popleft()
        if self._readings:
            self._readings[0].first = max(self._readings[0].first, last + 1)
        return None
