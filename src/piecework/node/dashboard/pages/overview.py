"""The front page: what has been happening, and whether the node is healthy."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from piecework.node.dashboard import node_health, plots, search_queries
from piecework.node.dashboard.formats import (
    OUTCOMES,
    about_tokens,
    compact,
    counted,
    duration,
    moment,
)
from piecework.node.dashboard.plots import Column
from piecework.node.dashboard.search_queries import JobCursor, JobSearch
from piecework.node.dashboard.sources import SAMPLE_EVERY_SECS, Sources
from piecework.node.dashboard.summary import SPANS, Counts, IndexSummary, Span
from piecework.node.dashboard.visits import PageContent, Visit
from piecework.node.market import job_queries
from piecework.node.market.job_queries import JobRow
from piecework.node.market.receipts import PHASES, transactions_of
from piecework.protocol.jobs import State

TIMED_JOBS = 1_000
WEIGHED_SETTLEMENTS = 20
_LATEST_JOBS = 6
_TIME_BOUNDS = (1, 3, 10, 30, 60, 180, 600, 1_800, 3_600)
_STEP_NAMES = ("post", "claim", "settle")


async def overview(visit: Visit) -> PageContent:
    sources, now = visit.sources, visit.now
    summary = await sources.summary()
    span_name = visit.choice("span", SPANS) or fitting_span(summary, now)
    span = SPANS[span_name]
    claimable = await sources.read(search_queries.open_by_period, now, span.step)
    settled = await sources.read(search_queries.latest_settled, TIMED_JOBS)
    latest = await sources.read(
        search_queries.find_jobs, JobSearch(), summary, now, JobCursor(), _LATEST_JOBS
    )
    pending, budgets = await sources.read(search_queries.pending_automations, now)
    gas, health = await asyncio.gather(_gas(sources, settled), _health(sources))
    facts = {
        "span": span_name,
        "step": span.step,
        "outcomes": _outcomes(summary, span, now, claimable),
        "timing": _timing(settled),
        "gas": gas,
        "escrow": summary.escrow,
        "escrow_plot": _escrow_plot(summary, span, now, sources.decimals),
        "claimed": summary.count("claimed"),
        "budgets": budgets,
        "pending": pending,
        "health": health,
        "latest": latest.rows,
    }
    return PageContent("overview.html", facts)


def fitting_span(summary: IndexSummary, now: int) -> str:
    """Return the default span: an hour for a deployment that is younger, else a day."""
    hour_ago = SPANS["1h"].starts(now)[0]
    recent = {
        at: t for at, t in summary.periods.get(SPANS["1h"].step, {}).items() if at >= hour_ago
    }
    ever = summary.periods.get(SPANS["30d"].step, {})
    return "1h" if _activity(recent) == _activity(ever) else "24h"


def _activity(periods: Mapping[int, Counts]) -> int:
    kinds = (*OUTCOMES, "runs", "failed_runs")
    return sum(period.get(kind, 0) for period in periods.values() for kind in kinds)


def time_labels(span: Span, now: int) -> list[str]:
    first, length = span.starts(now)[0], span.step * span.periods
    pattern = "%H:%M" if length <= 86_400 else "%d %b"
    return [*(moment(first + length * quarter // 4, pattern) for quarter in range(4)), "now"]


def period_title(start: int, what: str) -> str:
    return f"{moment(start, '%d %b %H:%M UTC')}: {what}"


def _outcomes(
    summary: IndexSummary, span: Span, now: int, claimable: dict[int, int]
) -> dict[str, Any]:
    columns, totals = [], Counter[str]()
    for start in span.starts(now):
        period = summary.periods.get(span.step, {}).get(start, {})
        counts = {outcome: period.get(outcome, 0) for outcome in OUTCOMES}
        counts["expired"] = max(0, counts["open"] - claimable.get(start, 0))
        counts["open"] -= counts["expired"]
        totals.update(counts)
        text = ", ".join(f"{n:,} {OUTCOMES[name].lower()}" for name, n in counts.items() if n)
        columns.append(Column(period_title(start, text), counts))
    plot = plots.stacked(columns, time_labels(span, now))
    return {"plot": plot, "totals": totals, "posted": totals.total()}


def average_escrows(summary: IndexSummary, span: Span, now: int) -> dict[int, int]:
    """Return the mean escrow by period, worked back from what is held now."""
    periods, held, averages = summary.periods.get(span.step, {}), summary.escrow, {}
    for start in reversed(span.starts(now)):
        period, end = periods.get(start, {}), min(start + span.step, now + 1)
        held -= (change := period.get("escrow", 0))
        held_for = change * end - period.get("escrow_times_at", 0)
        averages[start] = max(0, held + held_for // (end - start))
    return dict(reversed(averages.items()))


def _escrow_plot(summary: IndexSummary, span: Span, now: int, decimals: int) -> plots.Plot:
    columns = [
        Column(period_title(start, about_tokens(held, decimals)), {"money": held / 10**decimals})
        for start, held in average_escrows(summary, span, now).items()
    ]
    return plots.stacked(columns, time_labels(span, now)[::2], least_step=0.001)


def _timing(settled: Sequence[JobRow]) -> dict[str, Any]:
    waits = sorted(row.ended_at - row.posted_at for row in settled)
    counts = Counter(bisect_left(_TIME_BOUNDS, wait) for wait in waits)
    names = [f"up to {duration(bound)}" for bound in _TIME_BOUNDS]
    columns = [
        Column(f"{name}: {counted(counts[index], 'job')}", {"settled": counts[index]})
        for index, name in enumerate([*names, "longer"])
    ]
    labels = [duration(bound).replace(" min", "m").replace(" ", "") for bound in _TIME_BOUNDS]
    return {
        "plot": plots.stacked(columns, [*labels, "+"]),
        "jobs": len(waits),
        "median": waits[len(waits) // 2] if waits else None,
        "p95": waits[len(waits) * 95 // 100] if waits else None,
    }


async def _gas(sources: Sources, settled: Sequence[JobRow]) -> dict[str, Any]:
    """Plot the gas of one job from each recent settlement, weighted by the jobs settled with it."""
    job_ids = list({row.ended_tx: row.job_id for row in settled}.values())[:WEIGHED_SETTLEMENTS]
    found = await sources.read(job_queries.by_id, await sources.stable_sample(job_ids))
    rows = [row for row in found.values() if row.state == State.SETTLED]
    rows.sort(key=lambda row: (row.ended_block, row.ended_log_index))
    lives = [asyncio.gather(*map(sources.gas, transactions_of(row))) for row in rows]
    columns, spent, weighed = [], 0, 0
    for life in await asyncio.gather(*lives):
        if len(steps := [gas for gas in life if gas]) == len(PHASES):
            shares = {name: gas.share for name, gas in zip(_STEP_NAMES, steps, strict=True)}
            total, together = sum(shares.values()), steps[-1].jobs
            columns.append(Column(f"{total:,} gas, among {counted(together, 'job')}", shares))
            spent, weighed = spent + total * together, weighed + together
    return {
        "plot": plots.stacked(columns, ["earlier", "latest"]),
        "mean": compact(spent / weighed) if weighed else None,
        "jobs": weighed,
    }


async def _health(sources: Sources) -> dict[str, Any]:
    samples = [*sources.samples, sources.sample_health()]
    notices = sources.notices()
    return {
        "lag_trace": plots.trace([sample.lag for sample in samples]),
        "queue_trace": plots.trace([sample.queued for sample in samples]),
        "traced_secs": SAMPLE_EVERY_SECS * max(1, len(samples) - 1),
        "queued": samples[-1].queued,
        "most_lag": max(sample.lag for sample in samples),
        "most_queued": max(sample.queued for sample in samples),
        "indexer": node_health.indexer_state(notices),
        "relayer": node_health.relayer_state(notices, samples[-1].queued),
        "balance": await sources.relayer_balance(),
    }
