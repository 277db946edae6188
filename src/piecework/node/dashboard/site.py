"""The dashboard's routes, and what all of its responses have in common."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from piecework.node.dashboard import assets, export
from piecework.node.dashboard.limits import DashboardBusy, Turn, bounded_queue
from piecework.node.dashboard.pages import (
    automation,
    automations,
    channels,
    jobs,
    keepers,
    overview,
    providers,
    wallets,
)
from piecework.node.dashboard.rendering import templates_for
from piecework.node.dashboard.sources import Sources, SummaryNotReady
from piecework.node.dashboard.visits import PageContent, PageError, Visit
from piecework.node.db.database import DatabaseUnavailable

POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
# Swagger UI's stylesheet holds its icons.
_SWAGGER_POLICY = POLICY.replace("img-src 'self'", "img-src 'self' data:")
_HEADERS = {
    "content-security-policy": POLICY,
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_PAGES: dict[str, Callable[..., Awaitable[PageContent]]] = {
    "/": overview.overview,
    "/jobs": jobs.job_list,
    "/jobs/{job_id}": jobs.one_job,
    "/automations": automations.automation_list,
    "/automations/{number}": automation.one_automation,
    "/channels": channels.channel_list,
    "/channels/{channel_id}": channels.one_channel,
    "/wallets/{address}": wallets.one_wallet,
    "/providers": providers.provider_list,
    "/providers/{number}": providers.one_provider,
    "/models": providers.model_list,
    "/keepers": keepers.keepers,
}
_EXPORTS = {"/jobs.csv": export.jobs_csv, "/automations.csv": export.automations_csv}

PAGES_AT_ONCE, PAGES_WAITING = 8, 64
EXPORTS_AT_ONCE = 2
# A reader who stops reading must not hold a slot for ever.
_LONGEST_EXPORT_SECS = 1_800


class Site:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._templates = templates_for(sources)
        self._pages = bounded_queue(PAGES_AT_ONCE, PAGES_WAITING)
        self._exports = bounded_queue(EXPORTS_AT_ONCE, 0)
        handlers: dict[str, Callable[[Request], Awaitable[Response]]] = {
            **{path: partial(self._page, build) for path, build in _PAGES.items()},
            **{path: partial(self._export, rows) for path, rows in _EXPORTS.items()},
            **{f"/static/{name}": partial(_asset, name) for name in assets.ASSETS},
            "/docs": self._api_reference,
        }
        self.routes = [Route(path, handler) for path, handler in handlers.items()]
        """Plain routes, which the OpenAPI document leaves out."""

    async def unrouted(self, request: Request) -> Response | None:
        """Respond to a path that no route has, unless it is a program that asks."""
        path, query = request.scope["path"].rstrip("/"), request.url.query
        if any(route.path_regex.fullmatch(path) for route in self.routes):
            return RedirectResponse(quote(path) + (query and f"?{query}"), headers=_HEADERS)
        if "text/html" in request.headers.get("accept", ""):
            return await self._page(_no_such_page, request)
        return None

    async def _api_reference(self, request: Request) -> Response:
        page = self._templates.get_template("docs.html").render()
        return HTMLResponse(page, headers=_HEADERS | {"content-security-policy": _SWAGGER_POLICY})

    async def _page(
        self, build: Callable[..., Awaitable[PageContent]], request: Request
    ) -> Response:
        try:
            async with self._pages():
                visit = await self._visit(request)
                try:
                    return await self._render(visit, await build(visit, **request.path_params))
                except (PageError, SummaryNotReady) as error:
                    return await self._error_page(visit, error)
        except DashboardBusy:
            return _too_busy()
        except DatabaseUnavailable:
            return _try_again("The node cannot use its database.")

    async def _export(
        self, rows: Callable[[Visit], Awaitable[AsyncIterator[bytes]]], request: Request
    ) -> Response:
        visit = await self._visit(request)
        try:
            return _Download(await rows(visit), request.url.path[1:], self._exports)
        except (PageError, SummaryNotReady) as error:
            return await self._error_page(visit, error)
        except DatabaseUnavailable:
            return _try_again("The node cannot use its database.")

    async def _visit(self, request: Request) -> Visit:
        now = await self._sources.now()
        return Visit(self._sources, request.scope["path"], request.query_params, now)

    async def _error_page(self, visit: Visit, error: PageError | SummaryNotReady) -> Response:
        if isinstance(error, SummaryNotReady):
            advice = "The node is counting the chain's history. This page will appear by itself."
            error = PageError(503, "Still counting", advice)
        page = PageContent("problem.html", {"title": error.title, "advice": str(error)})
        return await self._render(visit, page, error.status)

    async def _render(self, visit: Visit, page: PageContent, status: int = 200) -> Response:
        facts: dict[str, Any] = {
            "visit": visit,
            "now": visit.now,
            "index": self._sources.sync.status,
            "notices": self._sources.notices(),
            "block": max(self._sources.index.block, 0),
        }

        def render() -> str:
            return self._templates.get_template(page.template).render(facts | page.facts)

        return HTMLResponse(await self._sources.compute(render), status, _HEADERS)


class _Download(StreamingResponse):
    def __init__(self, content: AsyncIterator[bytes], filename: str, turn: Turn) -> None:
        headers = _HEADERS | {"content-disposition": f'attachment; filename="{filename}"'}
        super().__init__(content, headers=headers, media_type="text/csv")
        self._turn = turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._turn(), asyncio.timeout(_LONGEST_EXPORT_SECS):
                await super().__call__(scope, receive, send)
        except DashboardBusy:
            await _too_busy()(scope, receive, send)


def _too_busy() -> Response:
    return _try_again("The dashboard is busy with other visitors.")


def _try_again(reason: str) -> Response:
    advice = f"{reason} Try again in a moment.\n"
    return Response(advice, 503, _HEADERS | {"retry-after": "5"}, "text/plain")


async def _no_such_page(visit: Visit) -> PageContent:
    raise PageError(404, "There is no such page", "Check the address, or choose a section above.")


async def _asset(name: str, request: Request) -> Response:
    headers = _HEADERS | {"cache-control": "public, max-age=31536000, immutable"}
    return Response(assets.content_of(name), headers=headers, media_type=assets.media_type_of(name))
