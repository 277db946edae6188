"""No read does more work as history grows, counted in steps of SQLite's virtual machine."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
from sqlalchemy import create_engine, select

from bench import _history
from piecework.automation.state import AutomationStatus
from piecework.node.automations import automation_queries
from piecework.node.automations.tables import automation_events, automations
from piecework.node.batches import batch_queries
from piecework.node.db.database import sqlite_url
from piecework.node.indexer import index_queries
from piecework.node.indexer.tables import catalog_events
from piecework.node.market import job_queries, totals
from piecework.node.market.job_queries import JobFilter, SearchTooWide
from piecework.node.market.receipts import payee_history
from piecework.node.market.tables import jobs, owner_totals
from piecework.protocol.jobs import State

NOW = 2_000_000_000
SHORT, LONG = 2_000, 8_000
EXAMINED = 100
HEAVY = _history.owner(1)
RECENT_BLOCK = _history.NEWEST_BLOCK - 20
FILTERS = {
    "owner": HEAVY,
    "provider_id": 1,
    "designated": (1,),
    "model_id": 2,
    "min_rate_in": 180_000,
    "min_rate_out": 10**9,
    "posted_before": RECENT_BLOCK,
    "posted_after": 1,
}
# Values that nothing has are what make a poor plan read everything.
UNMATCHED = {"owner": _history.owner(0), "provider_id": 99, "designated": (99,), "model_id": 99}


def filters_in(state):
    for values in (FILTERS, UNMATCHED, {"provider_id": 0}):
        for size in range(3):
            for names in itertools.combinations(values, size):
                yield JobFilter(state, **{name: values[name] for name in names})
    yield JobFilter(state, **FILTERS)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("plans") / "node.db" for _ in range(2)]
    for path, count in zip(paths, (SHORT, LONG), strict=True):
        _history.seed(path, count, NOW, recent=200)
    engines = [create_engine(sqlite_url(path)) for path in paths]
    yield engines
    for engine in engines:
        engine.dispose()


@pytest.fixture
def histories(engines, monkeypatch):
    """A short history and a long one. What a test writes is rolled back."""
    monkeypatch.setattr(job_queries, "MAX_EXAMINED", EXAMINED)
    with engines[0].connect() as short, engines[1].connect() as long:
        yield short, long


def steps(db, query):
    counted, driver = itertools.count(), db.connection.driver_connection
    driver.set_progress_handler(lambda: next(counted) < 0, 100)
    try:
        query(db)
    except SearchTooWide:
        pass
    finally:
        driver.set_progress_handler(None, 0)
    return 100 * next(counted)


def grows(histories, query):
    """Reading even one index entry for each further job takes more steps than this allows."""
    short, long = (steps(db, query) for db in histories)
    return long - short > (LONG - SHORT) // 2


def page(matching, newest_first=False, limit=5, offset=0):
    return lambda db: job_queries.page(
        db, matching, NOW, newest_first=newest_first, limit=limit, offset=offset
    )


def test_a_query_that_walks_an_owners_history_is_noticed(histories):
    walk = select(jobs.c.escrow).where(jobs.c.owner == HEAVY)
    assert grows(histories, lambda db: db.execute(walk).all())


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("state", [None, *State])
def test_no_listing_grows_with_history(histories, state, newest_first):
    assert [f for f in filters_in(state) if grows(histories, page(f, newest_first))] == []


def test_no_poll_grows_with_history(histories):
    for matching in filters_in(State.OPEN):
        poll = replace(matching, model_id=1, designated=(0, 1), slas=(3600,))
        assert not grows(
            histories, lambda db, poll=poll: job_queries.open_jobs(db, poll, NOW, 10)
        ), poll


QUERIES = {
    "one job": lambda db: job_queries.by_id(db, ["0x80", "0x81"]),
    "provider record": job_queries.active_jobs,
    "workloads": lambda db: job_queries.workloads(db, NOW),
    "summary": lambda db: totals.of_owner(db, HEAVY),
    "funding check": lambda db: job_queries.commitments(db, HEAVY, NOW, ["0x80"]),
    "receipt": lambda db: [
        job_queries.jobs_in_transaction(db, phase, RECENT_BLOCK, "0x")
        for phase in ("posted", "claimed", "ended")
    ],
    "overdue lines": lambda db: batch_queries.overdue_jobs(db, "batch", NOW, 10),
    "totals": lambda db: totals.count_blocks(db, RECENT_BLOCK, RECENT_BLOCK),
    "reorg": lambda db: index_queries.roll_back(db, RECENT_BLOCK),
}


@pytest.mark.parametrize("name", QUERIES)
def test_no_other_query_grows_with_history(histories, name):
    assert not grows(histories, QUERIES[name])


@pytest.mark.parametrize("owners", [None, [HEAVY]])
def test_the_collector_reads_nothing_of_automations_that_have_ended(histories, owners):
    ended = {
        "owner": _history.owner(2),
        "status": AutomationStatus.EVICTED,
        "expires_at": 0,
        "budget": 0,
    }
    listed = {"log_index": 0, "name": "ComputeListed", "args": {}, "tx_hash": "0x", "at": 0}
    for db, count in zip(histories, (SHORT, LONG), strict=True):
        rows = [ended | {"id": n, "words": "", "state": {}} for n in range(count)]
        db.execute(automations.insert(), rows)
        events = [listed | {"block": n, "automation_id": n} for n in range(count)]
        db.execute(automation_events.insert(), events)
    assert not grows(histories, lambda db: list(automation_queries.unended(db, owners, NOW)))


def test_the_funding_check_reads_nobody_elses_open_orders(histories):
    assert (
        steps(histories[1], lambda db: job_queries.commitments(db, _history.owner(0), NOW, ()))
        <= 200
    )


def test_a_receipt_reads_only_the_events_that_name_payees(histories):
    db = histories[0]
    prices = [{"block": n, "log_index": 0, "name": "AsksPublished", "args": {}} for n in range(500)]
    db.execute(catalog_events.insert(), prices)
    assert steps(db, lambda db: payee_history(db, 500, 0)) <= 200


def matches(row, m):
    expired = row.state == State.OPEN and row.expires_at < NOW
    return (
        m.state in (None, State.CANCELLED if expired else row.state)
        and m.owner in (None, row.owner)
        and m.provider_id in (None, row.provider_id or 0)
        and m.designated in (None, (row.designated,))
        and m.model_id in (None, row.model_id)
        and row.rate_in >= (m.min_rate_in or 0)
        and row.rate_out >= (m.min_rate_out or 0)
        and (m.posted_after or 0) < row.posted_block <= (m.posted_before or 2**53)
    )


@pytest.mark.parametrize("state", [None, *State])
def test_every_plan_gives_the_page_that_a_full_scan_would(histories, state, monkeypatch):
    monkeypatch.setattr(job_queries, "MAX_EXAMINED", SHORT)
    db = histories[0]
    rows = sorted(db.execute(select(jobs)), key=lambda row: (row.posted_block, row.job_id))
    for matching in filters_in(state):
        expected = [row.job_id for row in rows if matches(row, matching)]
        for newest_first, ordered in ((False, expected), (True, expected[::-1])):
            found = page(matching, newest_first, offset=3)(db)
            assert [row.job_id for row in found] == ordered[3:8], matching


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_search_that_is_too_wide_can_be_made_in_the_parts_that_it_names(histories, newest_first):
    db, rest, found, refusals = histories[0], JobFilter(State.SETTLED, model_id=2), [], 0
    near, far = ("posted_before", "posted_after")[:: -1 if newest_first else 1]
    everything = [row.job_id for row in db.execute(select(jobs)) if matches(row, rest)]
    while True:
        try:
            found += page(rest, newest_first, limit=1000)(db)
            break
        except SearchTooWide as refusal:
            refusals += 1
            found += page(replace(rest, **{near: refusal.split_at}), newest_first, limit=1000)(db)
            rest = replace(rest, **{far: refusal.split_at})
    assert refusals > 1
    assert sorted(row.job_id for row in found) == sorted(everything)


def test_one_indexed_filter_is_never_too_wide(histories):
    assert (
        len(page(JobFilter(owner=HEAVY), limit=2 * EXAMINED, offset=EXAMINED)(histories[0])) == 200
    )


@pytest.mark.parametrize("fork", [RECENT_BLOCK, -1])
def test_after_a_reorg_the_totals_are_those_of_the_jobs_that_are_left(histories, fork):
    db = histories[0]
    index_queries.roll_back(db, fork)
    counts, completed, escrowed = Counter(), Counter(), Counter()
    for job in db.execute(select(jobs)):
        key = job.owner, job.model_id
        counts[key] += 1
        completed[key] += job.state == State.SETTLED
        escrowed[key] += job.escrow
    assert set(db.execute(select(owner_totals))) == {
        (*key, counts[key], completed[key], escrowed[key]) for key in counts
    }
