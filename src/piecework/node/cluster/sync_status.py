"""The index's sync status, in any process. Only the leader follows the chain, and reports it."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import TypeAdapter

from piecework.chain.errors import ChainError, ChainUnreachable
from piecework.chain.logs.follower import MISMATCH_ADVICE, FollowerStatus
from piecework.chain.rpc.client import Rpc
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.election import Election
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.node.health import HealthProblem

# A change of leader that takes no longer than this fails no request.
_HANDOVER_SECS = 3.0
_LEADER_CHECK_SECS = 5.0
PROBE_SECS = 2.0
_PROBE_THRESHOLD = 3
LEADERLESS = {
    "no_leader": "No process of this node follows the chain just now.",
    "database_unavailable": "The node cannot use its database.",
}
_PUBLIC_MESSAGES = LEADERLESS | {
    "chain_unreachable": "The node cannot read the chain. Check its RPC endpoint.",
    "trailing": "The node's index or its RPC endpoint is behind the chain.",
    "index_mismatch": f"The node's index differs from the contracts. {MISMATCH_ADVICE}",
}
_CUT_OFF = "This process cannot reach the chain."


def public_message(reason: str) -> str:
    """Return why the index is not ready. A status's own detail may quote the RPC endpoint."""
    return _PUBLIC_MESSAGES.get(reason, "The node's index is catching up with the chain.")


@dataclass(frozen=True)
class LeaderReport:
    """The state of the leader's follower and senders."""

    status: FollowerStatus
    block_time_ms: int = 1_000
    paused: str | None = None
    held_back: str | None = None
    problems: tuple[HealthProblem, ...] = ()


_REPORT = TypeAdapter(LeaderReport)


@dataclass(frozen=True)
class Leading:
    """A new leader has started, and takes CatchUp requests."""

    TOPIC: ClassVar[str] = "Leading"


@dataclass(frozen=True)
class Volunteer:
    """The sender can reach the chain and the leader of that term cannot, so it should resign."""

    TOPIC: ClassVar[str] = "Volunteer"
    term: int


@dataclass(frozen=True)
class CatchUp:
    """Asks the leader to index up to the head."""

    TOPIC: ClassVar[str] = "CatchUp"
    request: str


@dataclass(frozen=True)
class CaughtUp:
    """The leader's reply to a CatchUp."""

    TOPIC: ClassVar[str] = "CaughtUp"
    request: str
    reached: bool


class SyncStatus:
    """The leader's report as this process sees it, and a way to wait for the index."""

    def __init__(
        self,
        database: Database,
        bus: EventBus,
        election: Election,
        own_report: Callable[[], LeaderReport | None],
    ) -> None:
        self._database = database
        self._bus = bus
        self._election = election
        self._own_report = own_report
        self._last_ready, self._ready_at = (
            LeaderReport(FollowerStatus("cold_start", None, None)),
            -math.inf,
        )
        self._parsed = ("", self._last_ready)
        self._requests: dict[str, asyncio.Future[bool | None]] = {}
        self._failed_probes = 0
        bus.subscribe(Volunteer, self._on_volunteer)
        bus.subscribe(CaughtUp, self._on_caught_up)
        bus.subscribe(Leading, lambda *_: self._repeat_requests())
        bus.snapshot(lambda db: None, lambda _: self._repeat_requests())

    @property
    def report(self) -> LeaderReport:
        if not self._election.is_current:
            return self._not_ready("database_unavailable")
        if self._failed_probes >= _PROBE_THRESHOLD and not self._election.leads:
            return self._not_ready("chain_unreachable")
        report = self._own_report() or self._published()
        if report is not None and report.status.ready:
            self._last_ready, self._ready_at = report, time.monotonic()
        is_between_leaders = report is None or report.status.reason == "cold_start"
        is_brief = time.monotonic() < self._ready_at + _HANDOVER_SECS
        if is_between_leaders and is_brief and self._bus.shared:
            return self._last_ready
        return report or self._not_ready(
            "database_unavailable" if self._database.fault else "no_leader"
        )

    @property
    def status(self) -> FollowerStatus:
        return self.report.status

    @property
    def block_time_ms(self) -> int:
        return self.report.block_time_ms

    def own_report_json(self) -> str | None:
        """Return the report to store with the lease, or None if this process does not lead."""
        _ = self.report  # An idle process must also know when it was last ready.
        own = self._own_report()
        return None if own is None else _REPORT.dump_json(own).decode()

    async def run(self, rpc: Rpc) -> None:
        """Probe the chain, and volunteer to lead if only the leader is cut off."""
        better_placed = 0
        while self._bus.shared:
            await asyncio.sleep(PROBE_SECS)
            try:
                await rpc.call("eth_blockNumber")
            except ChainError:
                self._failed_probes, better_placed = self._failed_probes + 1, 0
                continue
            self._failed_probes, leader = 0, self._published()
            is_cut_off = leader is not None and leader.status.reason == "chain_unreachable"
            better_placed = better_placed + 1 if is_cut_off else 0
            if better_placed >= _PROBE_THRESHOLD and (lease := self._election.lease):
                with suppress(DatabaseUnavailable):
                    await self._bus.publish(Volunteer(lease.term))

    async def catch_up(self) -> None:
        """Return once the block that is the head now is indexed. Raises ChainUnreachable."""
        while (reached := await self._request()) is None:
            pass
        if not reached:
            raise ChainUnreachable("The node cannot reach its chain.")

    async def first_sync(self) -> None:
        """Catch up, and wait until this process also sees the index as ready."""
        await self.catch_up()
        # The leader's report, and the first reading of the lease, may be a heartbeat behind.
        while self._bus.shared and not self.status.ready:
            await self._election.next_heartbeat()

    async def _request(self) -> bool | None:
        """Return whether the leader reached the head, or None if the request may have been lost."""
        request = uuid.uuid4().hex
        reply = self._requests[request] = asyncio.Future()
        try:
            await self._bus.publish(CatchUp(request))
            while not (await asyncio.wait([reply], timeout=_LEADER_CHECK_SECS))[0]:
                if self.status.reason in LEADERLESS:
                    raise DatabaseUnavailable("no process can lead")
            return reply.result()
        finally:
            del self._requests[request]

    def _on_volunteer(self, volunteer: Volunteer, _: Stamp) -> None:
        term = self._election.term
        if term is not None and term.number == volunteer.term and self._failed_probes:
            term.end("It cannot reach the chain, and another process can.")

    def _on_caught_up(self, message: CaughtUp, _: Stamp) -> None:
        if (reply := self._requests.get(message.request)) and not reply.done():
            reply.set_result(message.reached)

    def _repeat_requests(self) -> None:
        for reply in self._requests.values():
            if not reply.done():
                reply.set_result(None)

    def _published(self) -> LeaderReport | None:
        lease = self._election.lease
        if lease is None or lease.report is None or lease.holder == self._election.name:
            return None
        if lease.report != self._parsed[0]:
            self._parsed = (lease.report, _REPORT.validate_json(lease.report))
        return self._parsed[1]

    def _not_ready(self, reason: Any) -> LeaderReport:
        status = replace(
            self._last_ready.status, reason=reason, detail=LEADERLESS.get(reason, _CUT_OFF)
        )
        return LeaderReport(status, self._last_ready.block_time_ms)
