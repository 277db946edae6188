"""Which workers hold a control socket, here or in another process, and how to ask one to dial."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic import ValidationError

from piecework.node.catalog import ProviderEntry
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.market.views import logged_json
from piecework.protocol.wire.channels import ChannelOffer, ProviderChannels

# A process that starts is replayed the last 20 seconds of the bus.
_ANNOUNCE_SECS, _EXPIRY_SECS = 10, 30
_MAX_UNSENT_TOKENS = 1024


@dataclass(frozen=True)
class TunnelsHeld:
    """Bus message: all the operators whose control sockets a process holds."""

    TOPIC: ClassVar[str] = "TunnelsHeld"
    process: str
    operators: Sequence[str]


@dataclass(frozen=True)
class DialWanted:
    """Bus message: a client is waiting, in some process, for this operator's worker."""

    TOPIC: ClassVar[str] = "DialWanted"
    operator: str
    message: bytes


@dataclass(eq=False)
class Control:
    """One control socket: the messages that it has yet to send."""

    unsent: asyncio.Queue[bytes] = field(default_factory=lambda: asyncio.Queue(_MAX_UNSENT_TOKENS))


class Presence:
    """Goes by the operator's address, so that a former operator is sent no clients."""

    def __init__(self, bus: EventBus) -> None:
        self._bus = bus
        self._process = uuid.uuid4().hex
        self._here: dict[str, list[Control]] = {}
        self._elsewhere: dict[str, tuple[Sequence[str], float]] = {}
        bus.subscribe(TunnelsHeld, self._on_held, replay=True)
        bus.subscribe(DialWanted, lambda wanted, _: self._send(wanted.operator, wanted.message))

    def __len__(self) -> int:
        return sum(map(len, self._here.values()))

    def channels_of(self, provider: ProviderEntry) -> ProviderChannels | None:
        """Return the provider's published offer, if it has one that this node can read."""
        evidence = logged_json(provider.evidence)
        try:
            offer = ChannelOffer.model_validate(evidence["channels"])
        except (TypeError, KeyError, ValidationError):
            return None
        reachable = offer.url is not None or self.has(provider.operator)
        return ProviderChannels(**dict(offer), reachable=reachable)

    def has(self, operator: str) -> bool:
        now = time.monotonic()
        others = self._elsewhere.values()
        return operator in self._here or any(operator in held and now < end for held, end in others)

    async def request_dial(self, operator: str, message: bytes) -> None:
        """Send `message` on the operator's control socket. Raises DatabaseUnavailable."""
        if operator in self._here:
            self._send(operator, message)
        else:
            await self._bus.publish(DialWanted(operator, message))

    @asynccontextmanager
    async def holding(self, operator: str) -> AsyncIterator[Control]:
        """Make a new control socket the operator's. An older one may be dead and not yet closed."""
        control, controls = Control(), self._here.setdefault(operator, [])
        controls.append(control)
        try:
            await self._announce()
            yield control
        finally:
            controls.remove(control)
            if not controls:
                del self._here[operator]
                await self._announce()

    async def run(self) -> None:
        while self._bus.shared:
            await asyncio.sleep(_ANNOUNCE_SECS)
            if self._here:
                await self._announce()

    async def _announce(self) -> None:
        with suppress(DatabaseUnavailable):
            await self._bus.publish(TunnelsHeld(self._process, list(self._here)))

    def _send(self, operator: str, message: bytes) -> None:
        if controls := self._here.get(operator):
            with suppress(asyncio.QueueFull):
                controls[-1].unsent.put_nowait(message)

    def _on_held(self, held: TunnelsHeld, stamp: Stamp) -> None:
        if held.process != self._process:
            now = time.monotonic()
            live = {key: entry for key, entry in self._elsewhere.items() if now < entry[1]}
            end = now + _EXPIRY_SECS - stamp.age_secs
            self._elsewhere = live | {held.process: (held.operators, end)}
