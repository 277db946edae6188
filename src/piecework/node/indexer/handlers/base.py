"""The interface of an event handler, and what the handlers of one range of blocks share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sqlalchemy import Connection

from piecework.chain.abi.events import Event
from piecework.node.catalog import Catalog
from piecework.protocol.channels.signing import ChannelDomains

Values = dict[str, Any]

ALL_OTHERS = "*"
"""In place of an event's name: every event of that contract that no handler names."""


@dataclass
class BlockRange:
    """The blocks that are being indexed in one transaction."""

    last_block: int
    retain_until: int
    """When the retention ends of blobs that these blocks release."""
    catalog: Catalog
    """A private copy, as of the event that is being handled."""
    channel_domains: ChannelDomains | None = None

    # What every process is told once the range is committed.
    catalog_events: list[tuple[str, Values]] = field(default_factory=list)
    changed_jobs: list[str] = field(default_factory=list)
    models_with_new_jobs: set[int] = field(default_factory=set)


class Handler(ABC):
    """Indexes some events of some contracts. An instance lasts for one range of blocks."""

    EVENTS: ClassVar[Sequence[tuple[str, str]]]
    """Pairs of a contract, by its dotted path in a deployment's addresses, and an event."""

    def __init__(self, blocks: BlockRange) -> None:
        self.blocks = blocks

    @abstractmethod
    def handle(self, event: Event) -> None:
        """Take the next event in chain order. Raise LookupError if an earlier one is missing."""

    @abstractmethod
    def write(self, db: Connection) -> None:
        """Store what the events changed. It runs again if the transaction is retried."""

    @staticmethod
    @abstractmethod
    def roll_back(db: Connection, block: int) -> None:
        """Undo what was written for the blocks above `block`."""
