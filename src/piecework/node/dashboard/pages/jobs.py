"""Compute jobs: the list, and one job's life."""

import asyncio
import re
from typing import NamedTuple

from piecework.node.dashboard import search_queries
from piecework.node.dashboard.formats import OUTCOMES
from piecework.node.dashboard.search_queries import JobCursor, JobPage, JobSearch
from piecework.node.dashboard.visits import (
    ADDRESS,
    PAGE_ROWS,
    PageContent,
    PageError,
    Visit,
    bad_parameter,
)
from piecework.node.market import job_queries
from piecework.node.market.job_queries import JobRow
from piecework.node.market.receipts import GasShare, payments_of, transactions_of
from piecework.node.market.views import job_view, state_of
from piecework.protocol.jobs import FAIL_GRACE, Cause
from piecework.protocol.money import price

_ID_PREFIX = re.compile("(?:0x)?([0-9a-f]{4,64})(?:…[0-9a-f]*)?")
_CURSOR = re.compile("([0-9]{1,18})-(0x[0-9a-f]{64})?")


class TimelineStep(NamedTuple):
    outcome: str
    gas: GasShare | None
    at: int
    block: int
    tx_hash: str


class Countdown(NamedTuple):
    name: str
    started: int
    ends: int
    running: str
    run_out: str = ""


def outcome_of(row: JobRow, now: int) -> str:
    state, cause = state_of(row, now)
    return (cause if state.ended else state).name.lower()


def charge_of(row: JobRow) -> int | None:
    if row.cause != Cause.SETTLED:
        return None
    return price(row.rate_in, row.units_in, row.rate_out, row.completion_tok)


def search_of(visit: Visit) -> JobSearch | None:
    """Parse a search by owner, model name or id prefix. Return None if nothing can match."""
    text, model_id = visit.text("q").casefold(), visit.number("model")
    outcome, provider_id = visit.choice("outcome", OUTCOMES), visit.number("provider")
    chosen = None if model_id is None else [model_id]
    if not text or ADDRESS.fullmatch(text):
        return JobSearch(outcome, chosen, provider_id, owner=text or None)
    if named := [m.id for m in visit.catalog.models.values() if text in m.name.casefold()]:
        return JobSearch(outcome, [each for each in chosen or named if each in named], provider_id)
    if prefix := _ID_PREFIX.fullmatch(text):
        return JobSearch(outcome, chosen, provider_id, id_prefix=f"0x{prefix[1]}")
    return None


async def job_list(visit: Visit) -> PageContent:
    search, before = search_of(visit), _cursor_of(visit.text("before"))
    summary = await visit.sources.summary()
    found = JobPage([], None)
    if search is not None:
        found = await visit.sources.read(
            search_queries.find_jobs, search, summary, visit.now, before, PAGE_ROWS
        )
    facts = {
        "rows": found.rows,
        "older": found.next and f"{found.next.block}-{found.next.job_id}",
        "total": sum(map(summary.count, OUTCOMES)),
        "models": [(model.id, model.name) for model in visit.catalog.models.values()],
        "providers": [(number, f"Provider {number}") for number in visit.catalog.providers],
    }
    return PageContent("jobs.html", facts)


async def one_job(visit: Visit, job_id: str) -> PageContent:
    sources = visit.sources
    row = (await sources.read(job_queries.by_id, [job_id.lower()])).get(job_id.lower())
    if row is None:
        advice = "If it was posted a moment ago, it will appear here by itself."
        raise PageError(404, "There is no such job on this chain", advice)

    outcome = outcome_of(row, visit.now)
    transactions = transactions_of(row)
    spent = await asyncio.gather(*map(sources.gas, transactions))
    names = {"posted": "open", "claimed": "claimed", "ended": outcome}
    steps = [
        TimelineStep(names[tx.phase], gas, tx.at, tx.block, tx.tx_hash)
        for tx, gas in zip(transactions, spent, strict=True)
    ]
    payments = await sources.read(payments_of, row, job_view(row, visit.catalog, visit.now))
    facts = {
        "job": row,
        "outcome": outcome,
        "visited": {outcome, *(step.outcome for step in steps)},
        "steps": steps,
        "clocks": _clocks(row, outcome, visit.now),
        "payments": payments,
        "cap": price(row.rate_in, row.units_in, row.rate_out, row.units_out),
    }
    return PageContent("job.html", facts)


def _clocks(row: JobRow, outcome: str, now: int) -> list[Countdown]:
    if outcome == "open":
        return [Countdown("Expiry", row.posted_at, row.expires_at, "It can be claimed until then.")]
    if outcome != "claimed":
        return []
    deadline = Countdown(
        "Deadline",
        row.claimed_at,
        row.claimed_at + row.sla_secs,
        "The provider can settle until then.",
        "It is overdue. Anyone may reclaim it, and the client is refunded.",
    )
    rule = "Until then, handing it back costs the provider no reputation."
    grace = Countdown("Grace", row.claimed_at, row.claimed_at + FAIL_GRACE, rule)
    return [deadline, grace] if now <= grace.ends else [deadline]


def _cursor_of(text: str) -> JobCursor:
    if not text:
        return JobCursor()
    if not (found := _CURSOR.fullmatch(text)):
        raise bad_parameter("before", "taken from a link to older jobs")
    return JobCursor(int(found[1]), found[2] or "")
