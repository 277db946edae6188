"""Calls over payment channels: chooses the provider, and repeats what is safe to repeat."""

import asyncio
import builtins
import math
import os
import random
import time
from collections.abc import Awaitable, Callable

from piecework.chain import errors as chain_errors
from piecework.client import inputs
from piecework.client.channels.calls import CallInFlight, CallRequest, ChunkStream
from piecework.client.channels.channel import FINAL_CODES, Channel
from piecework.client.channels.closing import ChannelRefunder, ChannelStatus, status_of
from piecework.client.channels.context import ChannelContext
from piecework.client.channels.deposits import Depositor
from piecework.client.channels.dialling import Dialler
from piecework.client.channels.directory import Directory, Route
from piecework.client.channels.ledger import ChainLedger, NodeLedger
from piecework.client.channels.pool import ChannelPool
from piecework.client.channels.store import ChannelRecordStore
from piecework.client.direct import DirectCalls, suggesting_direct
from piecework.client.errors import (
    CallFailed,
    CallInterrupted,
    ChannelClosed,
    InputTooLarge,
    NoProvider,
    ProviderDistrusted,
    ProviderUnreachable,
)
from piecework.client.market import OfferFinder
from piecework.client.results import CallResult
from piecework.client.retries import note_retry, retry_deadline
from piecework.client.settings import ClientConfig
from piecework.client.spending_limit import CallLimit, SpendingLimiter
from piecework.client.verification import NodeVerifier
from piecework.keys.accounts import DEVELOPMENT_CHAIN_ID, default_dev_dir
from piecework.nodeapi import NodeClient
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.frames import MAX_BODY_BYTES
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.money import price
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.runtime.settings import variable_of
from piecework.runtime.tasks import all_of

# How long a call that could go elsewhere, or be a job, tries a provider that does not answer.
UNREACHABLE_SECS = 10
# How long a provider is passed over after it did not answer, and after it wasted a gas fee.
DOWN_SECS = 10
WASTED_DEPOSIT_SECS = 600
# The worker's view of the channel differs from ours, and a new session settles that.
_RESYNC_CODES = ("superseded", "not_attached", "voucher_too_small", "insufficient_balance")
# A call that the client cancels never gets as far as a retry, so this one is the worker's doing.
_SHUTDOWN_CODES = ("stopping", "cancelled")
_STALE_ROUTE_CODES = ("rates_too_low", "unknown_model")


class ChannelClient:
    """One wallet's payment channels, which open, top up and close by themselves."""

    def __init__(
        self,
        config: ClientConfig,
        node: NodeClient,
        market: OfferFinder,
        chain: tuple[NodeVerifier, DirectCalls] | None,
        connected: Callable[[], Awaitable[SpendingLimiter]],
    ) -> None:
        self._config = config
        self._node = node
        self._connected = connected
        self._direct = chain[1] if chain else None
        self._ledger = ledger = ChainLedger(node, chain[0]) if chain else NodeLedger(node)
        self._depositor = Depositor(node, ledger, config.patience)
        self._directory = Directory(
            node, market, ledger, config.channels.channel_max_withdraw_delay
        )
        self._context: ChannelContext | None = None
        self._pool: ChannelPool | None = None
        self._loading = asyncio.Lock()
        self._down: dict[int, tuple[float, PieceworkError]] = {}
        # Equal providers share the clients, and each client stays with one.
        self._tie_break = random.getrandbits(32)

    async def close(self) -> None:
        """Close the sessions. The channels stay open, for the next client of this wallet."""
        await self._directory.close()
        if self._pool is not None:
            await self._pool.close()
        if self._context is not None:
            await self._context.close()
        self._pool = self._context = None

    @property
    def deposit_txs(self) -> builtins.list[str]:
        """The hashes of the deposits that this client has made."""
        return self._depositor.tx_hashes

    # Providers

    async def offers(self, model: str, provider: int = 0) -> bool:
        """Return whether a provider offers a channel for `model`, and is not known to be down."""
        return bool(await self.routes(model, provider))

    async def routes(self, model: str, provider: int = 0) -> builtins.list[Route]:
        """Return the providers that could serve `model` over a channel now.

        Distrusted ones are listed only if there is no other, so that a call then says why it fails.
        """
        await self._connected()
        routes = [r for r in await self._directory.routes(model) if provider in (0, r.provider_id)]
        if not routes:
            return routes
        pool = self._pool or await self._load()
        routes = [route for route in routes if self._is_up(route, pool)]
        return [r for r in routes if r.provider_id not in pool.context.distrusted] or routes

    async def choose(
        self, model: str, *, units: tuple[int, int] = (1, 1), provider: int = 0
    ) -> int:
        """Return the provider that a call would go to. Save it, to repeat the call after a kill."""
        return (await self._choose(model, units, provider, None)).provider_id

    async def free_balance(self, provider_id: int) -> int:
        """Return what the channel with this provider can still pay for, or 0 if there is none."""
        return await (await self._load()).free_balance(provider_id)

    async def unreported_gas_fees(self, provider_id: int) -> int:
        """Return the gas fees that are paid, and that this provider's next results will carry."""
        records = (await self._open()).store.records()
        return sum(each.gas_fee_to_report for each in records if each.provider_id == provider_id)

    async def deposit_size(self) -> int:
        """Return what a deposit puts into a channel, unless the wallet or the limit is lower."""
        return (await self._open()).deposit

    # Calls

    async def call(
        self,
        model: str,
        request: JsonObject,
        *,
        units_out: int | None = None,
        provider: int = 0,
        max_rates: tuple[int, int] | None = None,
        request_id: bytes | None = None,
        on_send: Callable[[int], None] | None = None,
        limit: CallLimit | None = None,
    ) -> CallResult:
        """Run a model. A repeat with the same `request_id` and `provider` is not charged again.

        `on_send` is given the provider's id before each attempt, so that it can be saved.
        """
        prepared = _prepare(model, request, units_out, request_id, stream=False)
        prepared.on_send = on_send
        is_pinned = bool(provider and request_id)
        call = await self._send(CallInFlight, prepared, provider, max_rates, is_pinned, limit)
        assert call.result is not None
        return call.result

    async def stream(
        self,
        model: str,
        request: JsonObject,
        *,
        units_out: int | None = None,
        provider: int = 0,
        limit: CallLimit | None = None,
    ) -> ChunkStream:
        """Start a stream, and return it once its first chunk has come. The caller must close it."""
        prepared = _prepare(model, request, units_out, None, stream=True)
        stream = await self._send(ChunkStream, prepared, provider, None, False, limit)
        assert isinstance(stream, ChunkStream)
        return stream

    async def _send(
        self,
        kind: type[CallInFlight],
        request: CallRequest,
        provider: int,
        max_rates: tuple[int, int] | None,
        is_pinned: bool,
        limit: CallLimit | None,
    ) -> CallInFlight:
        limiter, units = await self._connected(), (request.units_in, request.units_out)
        retries: _Retries | None = None
        route: Route | None = None
        while True:
            channel = None
            try:
                fallback = provider if is_pinned else route.provider_id if route else 0
                route = await self._choose(request.model, units, provider, max_rates, fallback)
                channel = await (self._pool or await self._load()).channel_with(route)
                limiter.check_call(with_fee(request.ceiling_at(route), channel.record.fee_bps))
                if request.on_send is not None:
                    request.on_send(route.provider_id)
                call = await channel.start(kind, request, route, limit or limiter)
                await call.answered()
                return call
            except PieceworkError as error:
                retries = retries or _Retries(self._config.patience)
                if isinstance(error, CallInterrupted) and not request.stream:
                    # Only this provider can repeat it without a second charge.
                    provider, is_pinned, retries.interruption = error.provider_id, True, error
                await self._recover(error, request, route, channel, is_pinned, retries)

    async def _recover(
        self,
        error: PieceworkError,
        request: CallRequest,
        route: Route | None,
        channel: Channel | None,
        is_pinned: bool,
        retries: "_Retries",
    ) -> None:
        """Return when the call may be sent again, or raise."""
        code = error.code if isinstance(error, CallFailed) else None
        if channel is not None and isinstance(error, CallFailed) and code in FINAL_CODES:
            error = channel.end(error)
        deadline = retries.patient
        if isinstance(error, ChannelClosed):
            # A new channel costs another gas fee, so a provider must not close each at once.
            if not (again := channel is None or not channel.wasted_a_deposit):
                self._mark_down(error.provider_id, WASTED_DEPOSIT_SECS, error)
        elif isinstance(error, ProviderUnreachable) or code in _SHUTDOWN_CODES:
            again, deadline = True, retries.patient if is_pinned else retries.brief
            if route is not None:
                self._mark_down(route.provider_id, DOWN_SECS, error)
                self._directory.expire(request.model)
        elif isinstance(error, NoProvider):
            # A worker that restarts may take its offer down meanwhile.
            again, deadline = route is not None, retries.patient if is_pinned else retries.brief
        elif code in _RESYNC_CODES and channel is not None:
            again, deadline = True, retries.brief
            channel.resync()
        elif code in _STALE_ROUTE_CODES:
            again = route not in await self._directory.refresh(request.model)
        elif isinstance(error, CallFailed):
            again = code in ("busy", "chain_unreachable")
        else:
            interrupted = isinstance(error, CallInterrupted) and not request.stream
            again = interrupted or chain_errors.is_transient(error)
        if again and await deadline.sleep():
            note_retry(error)
        elif retries.interruption and (
            again or not isinstance(error, CallFailed | ProviderDistrusted)
        ):
            raise retries.interruption from (None if error is retries.interruption else error)
        else:
            raise error

    async def _choose(
        self,
        model: str,
        units: tuple[int, int],
        provider: int,
        max_rates: tuple[int, int] | None,
        fallback: int = 0,
    ) -> Route:
        """Return the cheapest route. Of equals, one with a channel saves a gas fee.

        With none left, the provider `fallback` is tried even if it seems to be down.
        """
        routes = [r for r in await self.routes(model, provider) if _is_within(r, max_rates)]
        if not routes:
            known = [r for r in await self._directory.routes(model) if _is_within(r, max_rates)]
            routes = [r for r in known if r.provider_id == fallback]
        if not routes:
            raise self._no_provider(model, provider, known)
        pool = self._pool or await self._load()

        def rank(route: Route) -> tuple[bool, int, bool, int]:
            is_new = route.provider_id not in pool.known_providers
            cost = price(route.rate_in, units[0], route.rate_out, units[1])
            tie_break = hash((route.provider_id, self._tie_break))
            return is_new and not pool.can_deposit, cost, is_new, tie_break

        route = routes[0] if len(routes) == 1 else min(routes, key=rank)
        if route.provider_id in pool.context.distrusted:
            raise pool.context.distrust_of(route.provider_id)
        return route

    def _is_up(self, route: Route, pool: ChannelPool) -> bool:
        if pool.is_connected(route.provider_id):
            return True
        down = self._down.get(route.provider_id)
        return route.reachable and (down is None or down[0] <= time.monotonic())

    def _mark_down(self, provider_id: int, seconds: float, error: PieceworkError) -> None:
        self._down[provider_id] = (time.monotonic() + seconds, error)

    def _no_provider(self, model: str, provider: int, known: builtins.list[Route]) -> NoProvider:
        who = f"Provider {provider} does not offer" if provider else "No provider offers"
        message = f"{who} {model!r} over a channel on these terms just now."
        for route in known:
            until, error = self._down.get(route.provider_id, (-math.inf, None))
            if provider in (0, route.provider_id) and until > time.monotonic():
                return NoProvider(f"{message} {error}")
        return NoProvider(f"{message} Start one with `piecework worker`, or pay by job.")

    # The wallet's channels

    async def list(self, *, direct: bool = False) -> builtins.list[ChannelStatus]:
        """Return this key's channels. With `direct`, or if the node is down, from the chain."""
        found = await (await self._closer(direct)).find(self._pool.held if self._pool else {})
        return [status_of(record, state) for record, state in found]

    async def close_channels(
        self, channel_id: str | None = None, *, direct: bool = False
    ) -> builtins.list[ChannelStatus]:
        """Close one channel, or all. Return once each deposit is back, or its time is set.

        With `direct`, the wallet sends the transactions and pays their gas, and no node is needed.
        """
        with suggesting_direct():
            closer, held = await self._closer(direct), self._pool.held if self._pool else {}
            await all_of(channel.wait_for_deposit() for channel in held.values())
            chosen = [
                (record, state)
                for record, state in await closer.find(held)
                if (record.id == channel_id.lower() if channel_id else state.unclaimed)
            ]
            if channel_id and not chosen:
                raise InvalidInput("This key has no such channel. See `piecework channel list`.")
            if chosen and not direct:
                await self._connected()
            return await all_of(closer.close(r, state, held.get(r.id)) for r, state in chosen)

    async def trust(self, provider_id: int) -> None:
        """Use a distrusted provider again."""
        context = await self._open()
        context.store.trust(provider_id)
        context.distrusted.pop(provider_id, None)

    async def _closer(self, direct: bool) -> ChannelRefunder:
        if direct and self._direct is None:
            raise InvalidInput("direct=True needs a deployment, which says where the chain is.")
        return ChannelRefunder(await self._open(), self._direct if direct else None)

    async def _load(self) -> ChannelPool:
        if self._pool is None:
            await self._connected()
            async with self._loading:
                if self._pool is None:
                    pool = ChannelPool(await self._open(), self._config.channel_payer)
                    await pool.load()
                    self._pool = pool
        return self._pool

    async def _open(self) -> ChannelContext:
        """Return what the channels share. With a deployment, this needs no node."""
        if self._direct is None:
            await self._connected()
        decimals = await self._direct.connect() if self._direct else self._node.info.decimals
        if self._context is None:
            config, domains = self._config, self._ledger.domains

            def amount(name: str) -> int:
                return inputs.atomic(getattr(config.channels, name), decimals, variable_of(name))

            deposit, max_in_flight = amount("channel_deposit"), amount("channel_max_in_flight")
            if config.channel_deposit is not None:
                deposit = inputs.atomic(config.channel_deposit, decimals, "channel_deposit")
            name = f"{domains.chain_id}-{domains.router}-{config.wallet.address}"
            is_development = domains.chain_id == DEVELOPMENT_CHAIN_ID
            self._context = ChannelContext(
                node=self._node,
                ledger=self._ledger,
                store=ChannelRecordStore(default_dev_dir().parent / "channels" / name),
                dialler=Dialler(config.node_url, self._ledger, allow_private=is_development),
                depositor=self._depositor,
                decimals=decimals,
                patience=config.patience,
                deposit=deposit,
                max_in_flight=max_in_flight,
            )
        return self._context


class _Retries:
    """How long one call is tried again, and whether it may already have been charged."""

    def __init__(self, patience: float) -> None:
        self.patient = retry_deadline(patience)
        self.brief = retry_deadline(min(patience, UNREACHABLE_SECS))
        self.interruption: CallInterrupted | None = None


def _prepare(
    model: str, request: JsonObject, units_out: int | None, request_id: bytes | None, stream: bool
) -> CallRequest:
    body = compact_json(request)
    if len(body) > MAX_BODY_BYTES:
        raise InputTooLarge(
            f"The input is {len(body):,} bytes, and a call carries at most {MAX_BODY_BYTES:,}. "
            "Split it, or pay by job."
        )
    if request_id is not None and len(request_id) != 32:
        raise InvalidInput("A request id is 32 bytes.")
    units_out = inputs.default_units_out(request) if units_out is None else units_out
    inputs.whole_number(units_out, "units_out", 0)
    units_in = max(1, len(body.decode()) // 4)
    return CallRequest(model, body, request_id or os.urandom(32), units_in, units_out, stream)


def _is_within(route: Route, max_rates: tuple[int, int] | None) -> bool:
    return max_rates is None or (route.rate_in <= max_rates[0] and route.rate_out <= max_rates[1])
