"""A JSON-RPC client over one endpoint or several, which it calls by number and never by URL."""

import asyncio
import logging
import time
from typing import Any, Protocol, Self

from piecework.chain.errors import ChainError, ChainUnreachable, RateLimited, Reverted, RpcError
from piecework.chain.rpc.endpoint import Endpoint, parse_urls
from piecework.chain.rpc.failover import (
    DEFAULT_TIMING,
    FailoverTiming,
    Head,
    Trouble,
    choose,
    update_health,
)

log = logging.getLogger(__name__)

# The first request waits this long for the slower endpoints, once one has shown that it will do.
_FIRST_CHECK_GRACE = 1.0
_IDLE_CHECKS = 12
_STATES: dict[Trouble | None, str] = {
    None: "is well",
    "unreachable": "cannot be reached",
    "rate_limited": "is limiting our requests",
    "behind": "is far behind the others",
    "stuck": "has stopped following the chain",
    "wrong_chain": "serves another chain",
}


class RpcCaller(Protocol):
    async def call(self, method: str, *params: object) -> Any: ...


class Network(Protocol):
    rpc_url: str
    chain_id: int


class Rpc:
    """A JSON-RPC client. `url` is one URL, or several in order of preference, space-separated.

    Of several, only those that serve `chain_id` are used. Without it, the first listed endpoint
    that responds decides the chain.
    """

    def __init__(
        self,
        url: str,
        *,
        chain_id: int | None = None,
        timeout: float = 20.0,
        timing: FailoverTiming = DEFAULT_TIMING,
    ) -> None:
        self.endpoints = [Endpoint(n, each, timeout) for n, each in enumerate(parse_urls(url), 1)]
        self.current = self.endpoints[0]
        self.switches = 0
        self._chain_id = chain_id
        self._timing = timing
        self._reported: dict[Endpoint, Trouble | None] = dict.fromkeys(self.endpoints)
        self._watching: asyncio.Task[None] | None = None
        self._checked = asyncio.Event()
        self._idle_checks = 0
        self._closed = False

    @classmethod
    def of(cls, network: Network) -> Self:
        return cls(network.rpc_url, chain_id=network.chain_id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._closed = True
        if self._watching is not None:
            self._watching.cancel()
            await asyncio.wait([self._watching])
            self._checked.set()
        for endpoint in self.endpoints:
            await endpoint.aclose()

    async def call(self, method: str, *params: object) -> Any:
        """Make a request. It fails over only if it gets no response, and never on an RPC error."""
        if len(self.endpoints) == 1:
            return await self._call_on(self.current, method, params)
        await self._keep_watch()
        untried, failures = list(self.endpoints), []
        while endpoint := self._next_of(untried):
            untried.remove(endpoint)
            try:
                return await self._call_on(endpoint, method, params)
            except ChainUnreachable as error:
                failures.append(error)
                self._decide()
            except (RpcError, Reverted):
                if failures and method == "eth_sendRawTransaction":
                    break  # The sender would take an error to mean that no node has it.
                raise
        raise self._outage(failures)

    def spare(self) -> Endpoint | None:
        """Return a healthy endpoint other than the one in use, for a second opinion."""
        others = (each for each in self.endpoints if each is not self.current)
        return next((each for each in others if each.is_usable and not each.fault), None)

    async def check_health(self) -> None:
        """Ask every endpoint for its chain and its head now."""
        await asyncio.gather(*map(self._probe, self.endpoints))
        self._decide()

    async def _call_on(self, endpoint: Endpoint, method: str, params: tuple[object, ...]) -> Any:
        try:
            result = await endpoint.call(method, *params)
        except ChainUnreachable as error:
            endpoint.fault = "rate_limited" if isinstance(error, RateLimited) else "unreachable"
            raise
        endpoint.fault = None
        return result

    def _next_of(self, untried: list[Endpoint]) -> Endpoint | None:
        fit = (each for each in untried if each.is_usable)
        return min(fit, key=lambda e: (e.fault is not None, e is not self.current), default=None)

    def _outage(self, failures: list[ChainUnreachable]) -> ChainUnreachable:
        if failures and all(isinstance(each, RateLimited) for each in failures):
            return failures[0]
        states = "; ".join(f"{each.number} {_STATES[each.trouble]}" for each in self.endpoints)
        return ChainUnreachable(
            f"None of the chain's RPC endpoints served the request ({states}). Check their URLs."
        )

    async def _keep_watch(self) -> None:
        self._idle_checks = 0
        if self._closed:
            raise ChainUnreachable("The connection to the chain was closed.")
        if self._watching is None or self._watching.done():
            self._checked.clear()
            self._watching = asyncio.create_task(self._watch())
        await self._checked.wait()

    async def _watch(self) -> None:
        """Run health checks for as long as requests keep coming."""
        await self._first_check()
        while self._idle_checks < _IDLE_CHECKS:
            self._idle_checks += 1
            await asyncio.sleep(self._timing.check_every)
            await self.check_health()

    async def _first_check(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            probes = {tasks.create_task(self._probe(each)) for each in self.endpoints}
            while probes:
                _, probes = await asyncio.wait(probes, timeout=_FIRST_CHECK_GRACE)
                # With no chain named, a quick endpoint must not name it ahead of an earlier one.
                if self._chain_id is not None or not probes or self.endpoints[0].head:
                    self._decide()
                if self.current.is_usable and self._chain_id is not None:
                    self._checked.set()
        self._checked.set()

    async def _probe(self, endpoint: Endpoint) -> None:
        responses = endpoint.responses
        try:
            async with asyncio.timeout(self._timing.probe_timeout):
                chain_id = await endpoint.call("eth_chainId")
                responses += 1
                block = await endpoint.call("eth_getBlockByNumber", "latest", False)
            # No block is younger than the moment when it is seen, whatever it says.
            made_at = min(int(block["timestamp"], 16), int(time.time()))
            head = Head(int(block["number"], 16), made_at)
            endpoint.saw(int(chain_id, 16), head)
        except TimeoutError:
            # If it has responded to others meanwhile, the probe only stood in a long queue.
            if endpoint.responses == responses:
                endpoint.fault = "unreachable"
                if any(each.is_usable and not each.fault for each in self.endpoints):
                    endpoint.stop_waiting()
        except RateLimited:
            endpoint.fault = "rate_limited"
        except (ChainError, LookupError, TypeError, ValueError):
            endpoint.fault = "unreachable"

    def _decide(self) -> None:
        now = time.monotonic()
        if self._chain_id is None:
            self._chain_id = next((each.chain_id for each in self.endpoints if each.head), None)
        update_health(self.endpoints, self._chain_id, now, self._timing)
        for endpoint in self.endpoints:
            if (trouble := endpoint.trouble) != self._reported[endpoint]:
                self._reported[endpoint] = trouble
                level = logging.WARNING if trouble else logging.INFO
                fields = {"endpoint": endpoint.number, "state": _STATES[trouble]}
                log.log(level, "RPC endpoint %(endpoint)d %(state)s.", fields)

        chosen = choose(self.endpoints, self.current, now, self._timing)
        if chosen is not self.current:
            if self.current.trouble:
                self.current.leave(now, self._timing)
            self.current, self.switches = chosen, self.switches + 1
            log.info("Using RPC endpoint %(endpoint)d.", {"endpoint": chosen.number})
