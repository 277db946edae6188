"""Which providers offer channels for a model, and at what rates. Calls read it from memory."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from piecework.client.channels.ledger import NodeLedger
from piecework.client.market import OfferFinder
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import Fees
from piecework.runtime.tasks import all_of, cancel_all

REFRESH_SECS = 30
# A model with no route is looked up again sooner, since its worker may be starting.
EMPTY_REFRESH_SECS = 1


@dataclass(frozen=True, slots=True)
class Route:
    """One provider's offer of a model over a channel."""

    provider_id: int
    rate_in: int
    rate_out: int
    fees: Fees
    url: str | None
    """None if it is reached through the node."""
    withdraw_delay: int
    reachable: bool


class Directory:
    def __init__(self, market: OfferFinder, ledger: NodeLedger, max_withdraw_delay: int) -> None:
        self._market = market
        self._ledger = ledger
        self._max_withdraw_delay = max_withdraw_delay
        self._routes: dict[str, tuple[list[Route], float]] = {}
        self._refreshing: dict[str, asyncio.Task[list[Route]]] = {}

    async def close(self) -> None:
        await cancel_all(self._refreshing.values())

    async def routes(self, model: str) -> list[Route]:
        """Return the routes. Old ones are refreshed in the background, and outlast an outage."""
        routes, read_at = self._routes.get(model, ([], None))
        if read_at is None:
            return await self.refresh(model)
        age = time.monotonic() - read_at
        if age > EMPTY_REFRESH_SECS and not any(route.reachable for route in routes):
            with suppress(PieceworkError):
                return await self.refresh(model)
        elif age > REFRESH_SECS:
            self._start_refresh(model)
        return routes

    def expire(self, model: str) -> None:
        """Have the routes read again soon, as when a provider may have moved."""
        if model in self._routes and time.monotonic() - self._routes[model][1] > EMPTY_REFRESH_SECS:
            self._start_refresh(model)

    async def refresh_if_old(self, model: str) -> None:
        self.expire(model)
        if model in self._refreshing:
            with suppress(PieceworkError):
                await self.refresh(model)

    async def refresh(self, model: str) -> list[Route]:
        return await asyncio.shield(self._start_refresh(model))

    def _start_refresh(self, model: str) -> asyncio.Task[list[Route]]:
        if model not in self._refreshing:
            self._refreshing[model] = asyncio.create_task(self._read(model))
            self._refreshing[model].add_done_callback(partial(self._keep, model))
        return self._refreshing[model]

    def _keep(self, model: str, task: asyncio.Task[list[Route]]) -> None:
        del self._refreshing[model]
        if not task.cancelled() and task.exception() is None:
            self._routes[model] = (task.result(), time.monotonic())
        elif model in self._routes:
            self._routes[model] = (self._routes[model][0], time.monotonic())

    async def _read(self, model: str) -> list[Route]:
        await self._market.model_id(model)
        if not self._ledger.has_channels:
            return []
        listing = await self._market.listing(model, max_age=0)
        offers = {
            provider_id: each.channels
            for provider_id, each in listing.providers.items()
            if each.channels and each.channels.withdraw_delay <= self._max_withdraw_delay
        }
        if not offers:
            return []
        if len(offers) > 1:
            with suppress(PieceworkError):  # Calls can do without the counts of free slots.
                await self._market.live_providers(listing)
        fees = await self._ledger.fees()
        checked = await all_of(self._ledger.rates_of(listing.shortest_asks[key]) for key in offers)
        return [
            Route(provider_id, *rates, fees, offer.url, offer.withdraw_delay, offer.reachable)
            for (provider_id, offer), rates in zip(offers.items(), checked, strict=True)
            if rates
        ]
