"""An operation in the outbox, and the messages that tell of its coming and its going."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from piecework.node.relay.calls import KINDS, Outcome
from piecework.node.relay.outbox_queries import Entry

_OUTCOMES = {kind.__name__: kind for kind in get_args(Outcome)}


@dataclass(eq=False)
class PendingOp:
    """An accepted operation. Everybody who submitted the same one holds the same ticket."""

    entry: Entry
    outcome: asyncio.Future[Outcome | None] = field(default_factory=asyncio.Future)
    """None if this process will not learn it."""
    tally: Callable[[], None] | None = None
    """Called once if the operation lands, however many hold the ticket."""
    # The leader's own notes.
    held_since: float = field(default_factory=time.monotonic)
    is_acknowledged: bool = False
    """Its caller may have been told that it is mined, or that the node keeps trying."""
    batch: str | None = None
    outages: int = 0
    reverts: int = 0

    @property
    def is_sheddable(self) -> bool:
        return KINDS[self.entry.operation.kind].sheddable


@dataclass(frozen=True)
class Queued:
    request: str
    rows: Sequence[Mapping[str, Any]]
    """Those of the request's operations that were not in the outbox already."""


@dataclass(frozen=True)
class Finished:
    fates: Mapping[str, tuple[str, Mapping[str, Any]]]

    @classmethod
    def of(cls, outcomes: Mapping[PendingOp, Outcome]) -> Self:
        return cls({t.entry.id: (type(o).__name__, vars(o)) for t, o in outcomes.items()})

    @property
    def outcomes(self) -> dict[str, Outcome]:
        return {key: _OUTCOMES[kind](**fields) for key, (kind, fields) in self.fates.items()}
