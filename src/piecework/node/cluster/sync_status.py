"""How the index stands against the chain, in a process that may not be the one that writes it."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from piecework.chain.logs.follower import MISMATCH_ADVICE, FollowerStatus
from piecework.chain.rpc.client import ChainError, ChainUnreachable, Rpc
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.election import Election
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.node.health import HealthProblem

# A change of leader that takes no longer than this refuses no request.
_HANDOVER_SECS = 3.0
_PATIENCE_SECS = 5.0
_PROBE_SECS = 2.0
_PROBES_TO_BE_SURE = 3
_LEADERLESS = {
    "no_leader": "No process of this node follows the chain just now.",
    "database_unavailable": "The node cannot use its database.",
}
_PUBLIC_MESSAGES = _LEADERLESS | {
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
    """What only the leader can know."""

    status: FollowerStatus
    block_time_ms: int = 1_000
    paused: str | None = None
    held_back: str | None = None
    problems: tuple[HealthProblem, ...] = ()


_REPORT = TypeAdapter(LeaderReport)


@dataclass(frozen=True)
class Leading:
    """A new leader is listening."""


@dataclass(frozen=True)
class Volunteer:
    """This process reaches the chain, and the leader of that term does not."""

    term: int


@dataclass(frozen=True)
class CatchUp:
    request: str


@dataclass(frozen=True)
class CaughtUp:
    request: str
    reached: bool


class SyncStatus:
    def __init__(
        self,
        database: Database,
        news: EventBus,
        election: Election,
        own_report: Callable[[], LeaderReport | None],
    ) -> None:
        self._database = database
        self._news = news
        self._election = election
        self._own_report = own_report
        self._last_ready, self._ready_at = (
            LeaderReport(FollowerStatus("cold_start", None, None)),
            -math.inf,
        )
        self._parsed = ("", self._last_ready)
        self._asking: dict[str, asyncio.Future[bool | None]] = {}
        self._failed_probes = 0
        news.subscribe(Volunteer, self._on_volunteer)
        news.subscribe(CaughtUp, self._on_caught_up)
        news.subscribe(Leading, lambda *_: self._ask_again())
        news.snapshot(lambda db: None, lambda _: self._ask_again())

    @property
    def report(self) -> LeaderReport:
        if not self._election.in_touch:
            return self._lacking("database_unavailable")
        if self._failed_probes >= _PROBES_TO_BE_SURE and not self._election.leads:
            return self._lacking("chain_unreachable")
        report = self._own_report() or self._published()
        if report is not None and report.status.ready:
            self._last_ready, self._ready_at = report, time.monotonic()
        is_between_leaders = report is None or report.status.reason == "cold_start"
        is_brief = time.monotonic() < self._ready_at + _HANDOVER_SECS
        if is_between_leaders and is_brief and self._news.shared:
            return self._last_ready
        return report or self._lacking(
            "database_unavailable" if self._database.fault else "no_leader"
        )

    @property
    def status(self) -> FollowerStatus:
        return self.report.status

    @property
    def block_time_ms(self) -> int:
        return self.report.block_time_ms

    def to_publish(self) -> str | None:
        _ = self.report  # An idle process must also know when it was last ready.
        own = self._own_report()
        return None if own is None else _REPORT.dump_json(own).decode()

    async def run(self, rpc: Rpc) -> None:
        """Every process needs the chain, and the leader's word says nothing of another's way."""
        better_placed = 0
        while self._news.shared:
            await asyncio.sleep(_PROBE_SECS)
            try:
                await rpc.call("eth_blockNumber")
            except ChainError:
                self._failed_probes, better_placed = self._failed_probes + 1, 0
                continue
            self._failed_probes, leaders = 0, self._published()
            is_cut_off = leaders is not None and leaders.status.reason == "chain_unreachable"
            better_placed = better_placed + 1 if is_cut_off else 0
            if better_placed >= _PROBES_TO_BE_SURE and (holding := self._election.holding):
                with suppress(DatabaseUnavailable):
                    await self._news.publish(Volunteer(holding.term))

    async def catch_up(self) -> None:
        """Return once the block that is the head now is indexed. Raises ChainUnreachable."""
        while (reached := await self._ask()) is None:
            pass
        if not reached:
            raise ChainUnreachable("The node cannot reach its chain.")

    async def _ask(self) -> bool | None:
        """None if the request may have been lost with a leader."""
        request = uuid.uuid4().hex
        answer = self._asking[request] = asyncio.Future()
        try:
            await self._news.publish(CatchUp(request))
            while not (await asyncio.wait([answer], timeout=_PATIENCE_SECS))[0]:
                if self.status.reason in _LEADERLESS:
                    raise DatabaseUnavailable("no process can lead")
            return answer.result()
        finally:
            del self._asking[request]

    def _on_volunteer(self, volunteer: Volunteer, _: Stamp) -> None:
        term = self._election.term
        if term is not None and term.number == volunteer.term and self._failed_probes:
            term.end("It cannot reach the chain, and another process can.")

    def _on_caught_up(self, message: CaughtUp, _: Stamp) -> None:
        if (answer := self._asking.get(message.request)) and not answer.done():
            answer.set_result(message.reached)

    def _ask_again(self) -> None:
        for answer in self._asking.values():
            if not answer.done():
                answer.set_result(None)

    def _published(self) -> LeaderReport | None:
        holding = self._election.holding
        if holding is None or holding.report is None or holding.holder == self._election.name:
            return None
        if holding.report != self._parsed[0]:
            self._parsed = (holding.report, _REPORT.validate_json(holding.report))
        return self._parsed[1]

    def _lacking(self, reason: Any) -> LeaderReport:
        status = replace(
            self._last_ready.status, reason=reason, detail=_LEADERLESS.get(reason, _CUT_OFF)
        )
        return LeaderReport(status, self._last_ready.block_time_ms)
