"""The tallies and the search, against counting and filtering every row."""

import itertools
from collections import Counter

import pytest
from sqlalchemy import create_engine, delete, insert, select

from bench._history import NEWEST_BLOCK, seed
from bench._history import owner as owner_number
from piecework.node.dashboard import search_queries, sources, spending_queries, summary
from piecework.node.dashboard.formats import OUTCOMES
from piecework.node.dashboard.pages.jobs import outcome_of
from piecework.node.dashboard.pages.overview import average_escrows
from piecework.node.dashboard.search_queries import JobCursor, JobSearch
from piecework.node.dashboard.summary import cost_of_row
from piecework.node.dashboard.tables import summaries
from piecework.node.db.database import sqlite_url
from piecework.node.indexer import index_queries
from piecework.node.indexer.tables import catalog_events, checkpoints
from piecework.node.market.tables import jobs
from tests.node.dashboard.pages import visit
from tests.support.contracts import counting
from tests.support.node import ok

NOW = 1_800_000_000


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "STRETCH", 45)
    monkeypatch.setattr(search_queries, "STRETCHES_AT_ONCE", 3)
    seed(tmp_path / "node.db", 1_500, NOW, recent=200)
    engine = create_engine(sqlite_url(tmp_path / "node.db"))
    with engine.begin() as connection:
        mark(connection, NEWEST_BLOCK)
        registered = {"block": 1, "name": "ProviderRegistered", "args": {"providerId": 2}}
        connection.execute(insert(catalog_events).values(log_index=0, **registered))
        yield connection
    engine.dispose()


def mark(db, block):
    db.execute(insert(checkpoints).values(block=block, hash=f"hash of {block}"))


def counted(db):
    while True:
        tallies, tip, _ = summary.advance(db)
        summary.save(db, tallies.block, tallies.model_dump_json(), tip)
        if tallies.block == tip.block:
            return tallies


def afresh(db):
    db.execute(delete(summaries))
    return summary.advance(db).summary


def newest_first(db):
    job = jobs.c
    return db.execute(select(jobs).order_by(job.posted_block.desc(), job.job_id.desc())).all()


def test_the_tallies_equal_a_count_of_every_row(db):
    rows, tallies = newest_first(db), counted(db)
    outcomes = Counter(outcome_of(row, now=0) for row in rows)
    assert {name: tallies.count(name) for name in outcomes} == outcomes
    assert tallies.escrow == sum(row.escrow for row in rows if outcome_of(row, 0) == "claimed")
    earned = sum(cost_of_row(row).charge for row in rows if row.provider_id == 2)
    assert tallies.providers[2]["earned"] == earned

    span = summary.SPANS["24h"]
    for start, average in average_escrows(tallies, span, NOW).items():
        end = min(start + span.step, NOW + 1)
        held = sum(
            row.escrow * max(0, min(end, row.ended_at or end) - max(start, row.claimed_at))
            for row in rows
            if row.claimed_at
        )
        assert average == held // (end - start)
        posted = Counter(outcome_of(r, 0) for r in rows if start <= r.posted_at < end)
        assert all(tallies.periods[span.step][start][name] == posted[name] for name in posted)


@pytest.mark.parametrize("depth", [1, 7, 140])
def test_counting_in_steps_and_through_a_reorg_equals_counting_afresh(db, monkeypatch, depth):
    whole = afresh(db)
    with monkeypatch.context() as patch:
        patch.setattr(summary, "STEPS_AT_ONCE", 35)
        assert counted(db) == whole
        stale = summary.advance(db)
        index_queries.roll_back(db, NEWEST_BLOCK - depth)
        mark(db, NEWEST_BLOCK - depth)
        summary.save(db, stale.summary.block, stale.summary.model_dump_json(), stale.tip)
        after = counted(db)
    assert after == afresh(db)
    assert after.places != whole.places


def test_a_search_finds_exactly_what_matches_however_it_is_cut_into_pages(db):
    rows, tallies = newest_first(db), counted(db)
    stopped_short = 0
    choices = ([None, *OUTCOMES], [None, [3, 4]], [None, 2], [None, owner_number(1)])
    for outcome, models, provider, client in itertools.product(*choices):
        search, found, before = JobSearch(outcome, models, provider, client), [], JobCursor()
        while before is not None:
            page, before = search_queries.find_jobs(db, search, tallies, NOW, before, 47)
            found += page
            stopped_short += before is not None and len(page) < 47
        assert found == [
            row
            for row in rows
            if outcome in (None, outcome_of(row, NOW))
            and (models is None or row.model_id in models)
            and provider in (None, row.provider_id or row.designated)
            and client in (None, row.owner)
        ], search
        totals = spending_queries.totals_of(db, search, tallies, NOW)
        assert totals == (len(found), cost_of_all(found), None), search
    assert stopped_short


def cost_of_all(rows):
    return sum(cost_of_row(row).total for row in rows)


def test_a_clients_totals_say_when_they_leave_older_jobs_out(db, monkeypatch):
    client, tallies = owner_number(1), counted(db)
    rows = [row for row in newest_first(db) if row.owner == client]
    for most, among in ((len(rows), None), (len(rows) - 1, len(rows) - 1), (100, 100)):
        monkeypatch.setattr(spending_queries, "MOST_READ", most)
        totals = spending_queries.totals_of(db, JobSearch(owner=client), tallies, NOW)
        assert totals == (most, cost_of_all(rows[:most]), among)
        spending = spending_queries.spending_of(db, client)
        older = [row for row in rows[most:] if outcome_of(row, NOW) == "settled"]
        assert spending.cost == cost_of_all(rows[:most] + older)
        assert (spending.jobs, spending.failed_among) == (len(rows), among)


def test_a_shortened_address_finds_every_client_that_looks_like_it(db):
    assert search_queries.clients_like(db, "0x000000…0001") == [owner_number(1)]
    assert len(search_queries.clients_like(db, "0x000000…1")) == 2


def test_a_summary_in_an_earlier_format_is_counted_again(db, monkeypatch):
    whole = afresh(db)
    earlier = whole.model_dump_json(exclude={"version", "totals"})
    db.execute(insert(summaries).values(block=NEWEST_BLOCK, summary=earlier))
    monkeypatch.setattr(summary, "STEPS_AT_ONCE", 500)
    assert counted(db) == whole


async def test_the_pages_forget_what_a_reorg_takes_back(
    node, chain, customer, provider, owner, counter, monkeypatch
):
    monkeypatch.setattr(sources, "SAVE_AFTER_STEPS", 1)
    await owner.create(counting(counter))
    order = await customer.order(located=False)
    claim = await provider.claim_op(ok(await customer.submit(order))["job_id"])
    await chain.mine(20)
    fork = await chain.snapshot()
    registry = chain.contracts.job_registry
    await chain.curate(registry.call("claim", order.job_id, claim.issued_at, claim.signature))
    await owner.execute(1)
    assert "Claimed 1 Open 0" in (await visit(node, "/"))["outcomes"]
    assert (await visit(node, "/keepers")).ids("keeper-") == [owner.address]

    await chain.revert(fork)
    await chain.mine(8)
    overview = await visit(node, "/")
    assert "Claimed 0 Open 1" in overview["outcomes"]
    assert "0.00 tokens for 0 jobs And 0.01 in the budgets" in overview["escrow"]
    assert (await visit(node, "/keepers")).ids("keeper-") == []
