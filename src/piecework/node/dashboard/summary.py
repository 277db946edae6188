"""Statistics over the whole index, so that no page has to count a million rows.

They are a fold over the index, block by block, and the indexer does none of that work. Now and
then the fold is saved under its block. A reorg deletes what was saved above the fork.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel
from sqlalchemy import Column, Connection, delete, insert, select

from piecework.node.automations.tables import automation_events
from piecework.node.dashboard.tables import summaries
from piecework.node.indexer.tables import checkpoints
from piecework.node.market.tables import jobs
from piecework.protocol.jobs import Cause
from piecework.protocol.money import price

STRETCH = 1_000
STEPS_AT_ONCE = 10_000
_KEPT = 16


class Span(NamedTuple):
    """The recent past, in `periods` of `step` seconds."""

    step: int
    periods: int

    def starts(self, now: int) -> range:
        last = now - now % self.step
        return range(last - (self.periods - 1) * self.step, last + 1, self.step)


SPANS = {
    "1h": Span(60, 60),
    "24h": Span(1_800, 48),
    "7d": Span(14_400, 42),
    "30d": Span(86_400, 30),
}

Counts = dict[str, int]


class IndexTip(NamedTuple):
    """The last block in the index."""

    block: int = -1
    hash: str = ""


class IndexSummary(BaseModel):
    block: int = -1
    escrow: int = 0
    stretches: list[int] = []
    """The jobs in order of posting, cut into about STRETCH each: the first block of each."""
    in_last_stretch: int = 0
    places: dict[str, dict[int, int]] = {}
    """For each outcome, model and provider, how many of its jobs each stretch has.
    An expired job counts as open, since no block says otherwise."""
    periods: dict[int, dict[int, Counts]] = {}
    """By step and start. Outcomes count in the period in which the job was posted."""
    providers: dict[int, Counts] = {}
    keepers: dict[str, Counts] = {}

    def count(self, facet: str) -> int:
        return sum(self.places.get(facet, {}).values())


class FoldResult(NamedTuple):
    summary: IndexSummary
    tip: IndexTip
    steps: int
    """How many rows were folded in since it was last saved."""


def tip(db: Connection) -> IndexTip:
    newest = select(checkpoints.c.block, checkpoints.c.hash).order_by(checkpoints.c.block.desc())
    row = db.execute(newest.limit(1)).first()
    return IndexTip(*row) if row else IndexTip()


def advance(db: Connection) -> FoldResult:
    """Fold about STEPS_AT_ONCE more rows of each kind into the saved summary."""
    saved = db.scalar(select(summaries.c.summary).order_by(summaries.c.block.desc()).limit(1))
    summary = IndexSummary.model_validate_json(saved) if saved else IndexSummary()
    fold, end = _Fold(summary), tip(db)
    job, event = jobs.c, automation_events.c
    ended = (job.posted_block, job.posted_at, job.ended_at, job.cause, job.provider_id, job.escrow)
    terms = (job.rate_in, job.units_in, job.rate_out, job.completion_tok)
    claimed = (job.posted_block, job.posted_at, job.claimed_at, job.provider_id, job.escrow)
    kinds: list[tuple[Column[int], tuple[Column[Any], ...], Any]] = [
        (job.posted_block, (job.posted_block, job.posted_at, job.model_id), fold.post),
        (job.claimed_block, claimed, fold.claim),
        (job.ended_block, (*ended, *terms), fold.end),
        (event.block, (event.name, event.at, event.args), fold.automation_event),
    ]

    upto = end.block
    for block, _, _ in kinds:
        ahead = select(block).where(block > summary.block).order_by(block)
        upto = min(upto, db.scalar(ahead.offset(STEPS_AT_ONCE).limit(1)) or upto)
    steps = 0
    for block, columns, take in kinds:
        query = select(*columns).where(block > summary.block, block <= upto).order_by(block)
        for row in db.execute(query).all():
            take(*row)
            steps += 1
    fold.finish(upto)
    return FoldResult(summary, end, steps)


def save(db: Connection, block: int, summary_json: str, read_at: IndexTip) -> None:
    """Store the summary, unless a reorg has come since it was read."""
    if db.scalar(select(checkpoints.c.hash).filter_by(block=read_at.block)) != read_at.hash:
        return
    db.execute(delete(summaries).filter_by(block=block))
    db.execute(insert(summaries).values(block=block, summary=summary_json))
    newest_first = select(summaries.c.block).order_by(summaries.c.block.desc())
    first_dropped = newest_first.offset(_KEPT).limit(1).scalar_subquery()
    db.execute(delete(summaries).where(summaries.c.block <= first_dropped))


class _Fold:
    def __init__(self, summary: IndexSummary) -> None:
        self._summary = summary
        self._places: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._minutes: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._providers: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._last_post_block = -1

    def post(self, block: int, at: int, model_id: int) -> None:
        summary = self._summary
        is_full = not summary.stretches or summary.in_last_stretch >= STRETCH
        if is_full and block != self._last_post_block:
            summary.stretches.append(block)
            summary.in_last_stretch = 0
        summary.in_last_stretch += 1
        self._last_post_block = block
        for facet in ("open", f"model:{model_id}"):
            self._places[facet][len(summary.stretches) - 1] += 1
        self._minutes[at // 60]["open"] += 1

    def claim(self, posted_block: int, posted_at: int, at: int, provider: int, escrow: int) -> None:
        stretch = self._move(posted_block, posted_at, "open", "claimed")
        self._places[f"provider:{provider}"][stretch] += 1
        self._providers[provider]["claimed"] += 1
        self._hold(escrow, at)

    def end(
        self,
        posted_block: int,
        posted_at: int,
        at: int,
        cause: int,
        provider: int | None,
        escrow: int,
        *terms: int,
    ) -> None:
        outcome = _OUTCOMES[cause]
        self._move(posted_block, posted_at, "claimed" if provider else "open", outcome)
        if provider:
            self._hold(-escrow, at)
            counts = self._providers[provider]
            counts["claimed"] -= 1
            counts[outcome] += 1
            counts["earned"] += price(*terms) if cause == Cause.SETTLED else 0

    def automation_event(self, name: str, at: int, args: dict[str, Any]) -> None:
        if name not in ("Ran", "EvictionRewarded"):
            return
        action = "evictions" if name != "Ran" else "runs" if args["succeeded"] else "failed_runs"
        counts = self._summary.keepers.setdefault(args["keeper"], {})
        _add(counts, {action: 1, "earned": args["reward"]})
        counts["last_at"] = at
        self._minutes[at // 60][action] += 1

    def finish(self, block: int) -> None:
        summary = self._summary
        summary.block = block
        for facet, change in self._places.items():
            _add(summary.places.setdefault(facet, {}), change)
        for provider, counts in self._providers.items():
            _add(summary.providers.setdefault(provider, {}), counts)
        if not self._minutes:
            return
        for span in SPANS.values():
            periods = summary.periods.setdefault(span.step, {})
            first = span.starts(max([max(self._minutes) * 60, *periods]))[0]
            for minute, counts in self._minutes.items():
                if (at := minute * 60) >= first:
                    _add(periods.setdefault(at - at % span.step, {}), counts)
            summary.periods[span.step] = {at: t for at, t in periods.items() if at >= first}

    def _move(self, posted_block: int, posted_at: int, before: str, after: str) -> int:
        stretch = bisect_right(self._summary.stretches, posted_block) - 1
        minute = self._minutes[posted_at // 60]
        self._places[before][stretch] -= 1
        self._places[after][stretch] += 1
        minute[before] -= 1
        minute[after] += 1
        return stretch

    def _hold(self, amount: int, at: int) -> None:
        """Record a change of escrow. The two sums give a period's exact mean."""
        self._summary.escrow += amount
        minute = self._minutes[at // 60]
        minute["escrow"] += amount
        minute["escrow_times_at"] += amount * at


_OUTCOMES = {int(cause): cause.name.lower() for cause in Cause}


def _add(counts: dict[Any, int], change: Mapping[Any, int]) -> None:
    for key, amount in change.items():
        counts[key] = counts.get(key, 0) + amount
        if not counts[key]:
            del counts[key]
