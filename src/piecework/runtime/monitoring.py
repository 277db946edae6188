"""The metrics port: `/metrics`, `/readyz` and `/healthz`, separate from the public API."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Protocol

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, ProcessCollector, generate_latest

from piecework.protocol.errors import PieceworkError
from piecework.runtime.metrics import gauge

LOOPBACK = "127.0.0.1"


class Monitored(Protocol):
    async def readiness(self) -> str:
        """Return `ready`, or a code for why it cannot do its work now."""

    async def metrics(self) -> Iterable[Metric]: ...


@dataclass(frozen=True)
class _Scrape:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


@asynccontextmanager
async def monitored(part: Monitored, port: int | None, host: str = LOOPBACK) -> AsyncIterator[None]:
    """Serve the metrics port until the block ends. With no port, nothing is served."""
    if port is None:
        yield
        return
    if not 1 <= port <= 65535:
        raise PieceworkError(f"{port} is not a port. Choose --metrics-port from 1 to 65535.")
    runner = web.AppRunner(_app_for(part), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise PieceworkError(
                f"Cannot serve metrics on {host}:{port}: {error.strerror}. "
                "Choose another --metrics-port or --metrics-host."
            ) from None
        yield
    finally:
        await runner.cleanup()


def _app_for(part: Monitored) -> web.Application:
    process = ProcessCollector(registry=None)
    release = gauge(
        "release", "The running version of piecework.", {version("piecework"): 1}, "version"
    )

    async def metrics(_: web.Request) -> web.Response:
        reason = await part.readiness()
        ready = gauge("ready", "1 while /readyz returns 200.", int(reason == "ready"))
        families = [release, ready, *await part.metrics(), *process.collect()]
        headers = {"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(_Scrape(families)), headers=headers)

    async def readiness(_: web.Request) -> web.Response:
        reason = await part.readiness()
        ready = reason == "ready"
        return web.json_response({"ready": ready, "reason": reason}, status=200 if ready else 503)

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"ok": True})

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/readyz", readiness), web.get("/healthz", health)]
    )
    return app
