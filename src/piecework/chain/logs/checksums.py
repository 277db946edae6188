"""Checksums of events, to compare two readings of the same blocks."""

import zlib
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from piecework.chain.abi.events import Event

_LARGEST_WEIGHT = 1 << 20


class VerifiedBlock(NamedTuple):
    block: int
    checksum: int
    """The checksum of all events up to the end of that block."""


def checksum_of(events: Iterable[Event]) -> int:
    """Return a sum of per-event weights, so that one event cannot stand in for another.

    The log index is left out, since clients do not all number a block's logs alike.
    """
    alike = Counter(map(attrgetter("block", "tx_hash", "name"), events))
    return sum(
        count * (1 + zlib.crc32(f"{block} {tx_hash} {name}".encode()) % _LARGEST_WEIGHT)
        for (block, tx_hash, name), count in alike.items()
    )


def fullest(*readings: Iterable[Event]) -> list[Event]:
    """Merge readings in chain order, taking each block whole from the one with most of it."""
    blocks: dict[int, list[Event]] = {}
    for reading in readings:
        by_place = {(event.block, event.log_index): event for event in reading}
        in_order = (by_place[place] for place in sorted(by_place))
        for number, group in groupby(in_order, attrgetter("block")):
            events = list(group)
            if number not in blocks or checksum_of(events) > checksum_of(blocks[number]):
                blocks[number] = events
    return [event for number in sorted(blocks) for event in blocks[number]]
