"""Chooses the providers for a batch's calls, and bounds what the calls and their deposits cost."""

from collections import Counter
from typing import NamedTuple

from piecework.client.batch.input_index import IndexedLine
from piecework.client.channels.client import ChannelClient
from piecework.client.channels.directory import Route
from piecework.protocol.money import BASIS_POINTS, price

# Each provider costs a gas fee, so a few lines are not spread over many.
LINES_PER_PROVIDER = 64


class ChannelEstimate(NamedTuple):
    charges: int
    """With the percentage fee."""
    gas_fees: int
    from_wallet: int
    """What the wallet must hold, given what the channels do."""


def choose_routes(
    routes: list[Route], units: tuple[int, int], premium: int, lines: int
) -> list[Route]:
    """Return the cheapest routes that ask at most `premium` per cent over the best one."""
    routes = sorted(routes, key=lambda route: route.rate_in * units[0] + route.rate_out * units[1])
    rate_in, rate_out = (
        rate * (100 + premium) // 100 for rate in (routes[0].rate_in, routes[0].rate_out)
    )
    admitted = [each for each in routes if each.rate_in <= rate_in and each.rate_out <= rate_out]
    return admitted[: _divide_up(lines, LINES_PER_PROVIDER)]


def highest_cost_of(line: IndexedLine, routes: list[Route]) -> int:
    """Return the line's ceiling on the dearest route. The fee is on a total, so it rounds up."""
    ceiling = max(price(r.rate_in, line.units_in, r.rate_out, line.units_out) for r in routes)
    return ceiling + _divide_up(ceiling * routes[0].fees.fee_bps, BASIS_POINTS)


def most_deposits(charges: int, free: int, deposit: int) -> int:
    """Return how many deposits the charges can cause. A top-up comes with a quarter of one left."""
    return max(0, _divide_up(charges + deposit // 4 - free, deposit))


class ChannelCosts:
    def __init__(self) -> None:
        self._charges = 0
        self._most_by_provider = Counter[int]()
        self._gas_fee = 0

    def add(self, cost: int, routes: list[Route]) -> None:
        """Count a line that may take any of these routes."""
        self._charges += cost
        for route in routes:
            self._most_by_provider[route.provider_id] += cost
            self._gas_fee = route.fees.gas_fee

    async def estimate(self, channels: ChannelClient) -> ChannelEstimate:
        gas_fees = covered = unreported = 0
        for provider_id, most in self._most_by_provider.items():
            free, deposit = await channels.free_balance(provider_id), await channels.deposit_size()
            gas_fees += self._gas_fee * most_deposits(most, free, max(deposit, 1))
            covered += min(free, most)
            unreported += await channels.unreported_gas_fees(provider_id)
        lacking = self._charges - covered
        from_wallet = lacking + gas_fees if lacking > 0 else 0
        return ChannelEstimate(self._charges, gas_fees + unreported, from_wallet)


def _divide_up(amount: int, by: int) -> int:
    return -(-amount // by)
