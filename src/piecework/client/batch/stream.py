"""One model's lines, from their orders to their results.

Orders go out in whole transactions' worth, and each provider is kept a few of those ahead. So it
finds a full batch to claim whenever it has room, and a faster provider gets more of the lines.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from piecework.client.batch.buyer import Buyer, together
from piecework.client.batch.ordering import Orderer
from piecework.client.batch.plan import Tariff
from piecework.client.batch.reports import CANCELLED, EXPIRED, Problem
from piecework.client.batch.sheet import Line, Sheet
from piecework.client.batch.state import State
from piecework.client.batch.tally import Tally
from piecework.client.errors import (
    JobCancelled,
    JobFailed,
    JobUnreachable,
    ResultRejected,
    UnknownJob,
    UnknownModel,
)
from piecework.client.market import Demand
from piecework.client.orders import Draft
from piecework.client.patience import Patience, patiently
from piecework.client.results import Result
from piecework.client.spending_limit import cost_of
from piecework.nodeapi import NotFound
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import MAX_BATCH_LINES, Cause, Order
from piecework.protocol.openai import WrongShape, build_response
from piecework.protocol.wire.jobs import Job

PER_PROVIDER = 4 * MAX_BATCH_LINES
PER_MODEL = 16 * MAX_BATCH_LINES
ROUND_CHARS = 8 * 2**20
MAX_ORDERS_IN_VAIN = 3
# How often to look for providers that have come or gone.
LOOK_SECS = 5.0
# Longer than a worker's restart, and far shorter than the hour that its orders would wait.
GONE_SECS = 60.0
# For the node to see a reorg that our own endpoint saw first.
REORG_SECS = 5.0

NO_PROVIDER = Problem(
    "no_provider", "No provider serves its model at the price that was shown. Run the batch again."
)


def deal(waiting: int, loads: Mapping[int, int], room: int) -> list[int]:
    """A provider for each line to order now: whole batches, or even shares of the last lines."""
    left = min(waiting, room // MAX_BATCH_LINES * MAX_BATCH_LINES)
    rooms = {
        provider: (PER_PROVIDER - load) // MAX_BATCH_LINES * MAX_BATCH_LINES
        for provider, load in loads.items()
        if PER_PROVIDER - load >= MAX_BATCH_LINES
    }
    step = 1 if left == waiting else MAX_BATCH_LINES
    dealt: list[int] = []
    for place, provider in enumerate(sorted(rooms, key=rooms.__getitem__)):
        share = min(rooms[provider], left // (len(rooms) - place) // step * step)
        dealt, left = [provider] * share + dealt, left - share
    return dealt


class Terms(NamedTuple):
    """An order can be claimed while its provider is live and asks no more than this."""

    designated: int
    sla_secs: int
    rate_in: int
    rate_out: int

    @classmethod
    def of(cls, order: Order | Job) -> "Terms":
        return cls(order.designated, order.sla_secs, order.rate_in, order.rate_out)


@dataclass(eq=False)
class _Flight:
    line: Line
    job_id: str
    terms: Terms
    served_before: int
    recalled: bool = False


class Stream:
    def __init__(
        self,
        model: str,
        tariff: Tariff | None,
        buyer: Buyer,
        state: State,
        sheet: Sheet,
        orderer: Orderer,
        tally: Tally,
    ) -> None:
        self._model = model
        self._tariff = tariff
        self._buyer = buyer
        self._state = state
        self._sheet = sheet
        self._orderer = orderer
        self._tally = tally
        self._flights: set[_Flight] = set()
        self._served = 0
        self._landed = asyncio.Event()

    async def run(self, under_way: list[tuple[Line, Job]]) -> None:
        async with asyncio.TaskGroup() as tasks:

            def follow(line: Line, job_id: str, order: Order | Job, *, resumed: bool) -> None:
                flight = _Flight(line, job_id, Terms.of(order), self._served)
                self._flights.add(flight)
                self._tally.under_way += 1
                tasks.create_task(self._follow(flight, resumed))

            def on_posted(line: Line, draft: Draft) -> None:
                follow(line, draft.job_id, draft.order, resumed=False)

            for line, job in under_way:
                follow(line, job.job_id, job, resumed=True)
            watching = tasks.create_task(self._recall_from_absent_providers())
            patience = Patience(self._buyer.settings.patience)
            while (lines := await self._next_round()) is not None:
                assert self._tariff is not None
                if drafts := await self._orderer.draft(lines, self._tariff):
                    await self._orderer.post(drafts, on_posted, lambda: self._tally.under_way > 0)
                    patience = Patience(self._buyer.settings.patience)
                elif not await patience.pause():
                    self._give_up()
            watching.cancel()

    # Feeding

    async def _next_round(self) -> list[tuple[Line, int]] | None:
        """Lines and their providers, as soon as there is room. None once all lines have ended."""
        while True:
            if not self._sheet.page("to_order", self._model, 1):
                if not self._flights:
                    return None
            elif not (providers := await self._providers()):
                self._give_up()
                continue
            elif lines := self._deal_to(providers):
                return lines
            await self._until_a_batch_has_ended()

    def _give_up(self) -> None:
        for line in self._sheet.each("to_order", self._model):
            self._tally.skip(line, NO_PROVIDER)

    def _deal_to(self, providers: list[int]) -> list[tuple[Line, int]]:
        lines = self._sheet.page("to_order", self._model, PER_MODEL + 1)
        loads = Counter(flight.terms.designated for flight in self._flights)
        dealt = deal(len(lines), {p: loads[p] for p in providers}, PER_MODEL - len(self._flights))
        fitting = sum(size <= ROUND_CHARS for size in accumulate(line.size for line in lines))
        return list(zip(lines[: max(1, fitting)], dealt, strict=False))

    async def _providers(self) -> list[int]:
        """Live providers within the tariff. After a node's restart there are none for a while."""
        if (tariff := self._tariff) is None:
            return []
        settings = self._buyer.settings
        terms = Terms(0, settings.sla, tariff.rate_in, tariff.rate_out)
        patience = Patience(settings.patience)
        while True:
            providers = await patiently(lambda: self._taking(terms), settings.patience)
            if providers or not await patience.pause():
                return providers

    async def _taking(self, terms: Terms) -> list[int]:
        demand = Demand(self._model, terms.sla_secs, terms.designated)
        try:
            offers = await self._buyer.market.survey(
                demand, (1, 1), (terms.rate_in, terms.rate_out)
            )
        except UnknownModel:
            return []
        return [offer.candidate.provider_id for offer in offers]

    async def _until_a_batch_has_ended(self) -> None:
        fewer = max(0, len(self._flights) - MAX_BATCH_LINES)
        with suppress(TimeoutError):
            async with asyncio.timeout(LOOK_SECS):
                while len(self._flights) > fewer:
                    self._landed.clear()
                    await self._landed.wait()
        self._state.commit()

    async def _recall_from_absent_providers(self) -> None:
        absent_since: dict[Terms, float] = {}
        while True:
            await asyncio.sleep(LOOK_SECS)
            try:
                now, in_use = time.monotonic(), {flight.terms for flight in self._flights}
                absent_since = {
                    terms: absent_since.get(terms, now)
                    for terms in in_use
                    if not await self._taking(terms)
                }
                gone = {terms for terms, since in absent_since.items() if now - since >= GONE_SECS}
                await together(self._recall(each) for each in self._flights if each.terms in gone)
            except PieceworkError:
                absent_since = {}  # A node that is away says nothing of the providers.

    async def _recall(self, flight: _Flight) -> None:
        if not flight.recalled:
            flight.recalled = True
            try:
                await self._buyer.cancel_if_open(flight.job_id)
            except BaseException:
                flight.recalled = False
                raise

    # Collecting

    async def _follow(self, flight: _Flight, resumed: bool) -> None:
        line = flight.line

        def container() -> bytes:
            return draft.container if (draft := self._state.draft(line.key)) else b""

        try:
            async with self._buyer.containers.available(
                flight.job_id, container, check_now=resumed
            ):
                result = await self._result(flight.job_id)
            self._complete(line, result)
        except JobFailed as failure:
            message = f"{failure} {failure.reason or ''}".strip()
            problem = Problem(failure.code or "job_failed", message)
            self._tally.fail(line, problem, cost_of(failure.job))
        except JobCancelled as ending:
            self._state.set_aside(line.key)
            if flight.recalled or ending.job.ended_because is Cause.EXPIRED:
                self._order_again(flight)
            else:
                self._tally.skip(line, CANCELLED)  # by its owner, who would not want it back
        except UnknownJob:
            self._order_again(flight)  # A reorg took it. Its draft stays, so it is the same job.
        except (ResultRejected, JobUnreachable) as error:
            if isinstance(error, JobUnreachable) and not isinstance(error.__cause__, NotFound):
                raise
            # It may have been paid for, so its job stays, and each run asks for the result again.
            message = f"{error} To pay for a new job instead, give the line another custom_id."
            self._tally.skip(line, Problem("result_unavailable", message))
        self._flights.remove(flight)
        self._tally.under_way -= 1
        self._landed.set()

    async def _result(self, job_id: str) -> Result:
        """The node and the chain disagree for a moment if a reorg comes between their answers."""
        with suppress(ResultRejected):
            return await self._buyer.client.result(job_id)
        await asyncio.sleep(min(self._buyer.settings.patience, REORG_SECS))
        return await self._buyer.client.result(job_id)

    def _complete(self, line: Line, result: Result) -> None:
        self._served += 1
        call = self._sheet.request(line).call
        try:
            answer = build_response(call, result.body, result.job_id, result.job.posted_at)
        except WrongShape as error:
            self._tally.fail(line, Problem("invalid_result", str(error)), result.cost)
        else:
            self._tally.complete(line, answer, result)

    def _order_again(self, flight: _Flight) -> None:
        """An order that waited behind lines that were being served was not in vain."""
        line = flight.line
        in_vain = line.orders + (self._served == flight.served_before)
        if in_vain < MAX_ORDERS_IN_VAIN:
            self._sheet.move(line._replace(orders=in_vain), "to_order")
        else:
            self._tally.skip(line, EXPIRED)
