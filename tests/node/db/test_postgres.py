"""What is particular to a server: many writers, lost connections, silence and passwords."""

import asyncio
import os
import signal
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import pytest
from sqlalchemy import func, insert, select
from sqlalchemy.exc import DBAPIError

from bench import _history
from piecework.node.auth import credentials
from piecework.node.auth.credentials import SessionOwner
from piecework.node.dashboard import search_queries, summary
from piecework.node.dashboard.search_queries import JobCursor, JobSearch
from piecework.node.db import postgres as backend
from piecework.node.db.database import Database, DatabaseUnavailable, StoreError, sqlite_url
from piecework.node.indexer import index_queries
from piecework.node.indexer.tables import checkpoints
from piecework.node.market import job_queries, totals
from piecework.node.market.job_queries import SearchTooWide
from piecework.node.settings import NodeSettings
from piecework.protocol.jobs import State
from tests.node.batches.test_plans import HEAVY, NOW, RECENT_BLOCK, filters_in, page
from tests.support.node import Customer, NodeUnderTest, refusal_of
from tests.support.waiting import eventually

COUNT = select(func.count()).select_from(checkpoints)


@pytest.fixture
async def database(postgres_url):
    with closing(Database(postgres_url)) as database:
        await database.open(1, "0xa")
        yield database


def ask(statement):
    return lambda db: db.exec_driver_sql(statement).scalar()


def add_the_next(db):
    db.execute(insert(checkpoints), {"block": db.scalar(COUNT), "hash": ""})


async def test_several_writers_migrate_once_and_never_act_on_the_same_state(postgres_url):
    with ExitStack() as stack:
        many = [stack.enter_context(closing(Database(postgres_url))) for _ in range(3)]
        await asyncio.gather(*(each.open(1, "0xa") for each in many))
        await asyncio.gather(*(each.write(add_the_next) for each in many * 20))
        assert await many[0].read(lambda db: db.scalar(COUNT)) == 60

        assert len(set(await asyncio.gather(*(d.write(credentials.nonce_key) for d in many)))) == 1
        logins = (d.write(credentials.open_session, "a nonce", SessionOwner("0xb")) for d in many)
        assert len([grant for grant in await asyncio.gather(*logins) if grant]) == 1


async def test_a_commit_waits_for_the_disk_whatever_the_servers_default(database, postgres):
    assert postgres.execute("SHOW synchronous_commit") == [("off",)]
    assert await database.write(ask("SHOW synchronous_commit")) == "on"


async def test_a_connection_that_was_closed_in_the_pool_fails_nobody(
    database, postgres, postgres_url
):
    for call in (database.write, database.read):
        postgres.cut_connections(postgres_url)
        assert await call(ask("SELECT 1")) == 1
    assert database.failures == 0


async def test_a_write_whose_commit_is_in_doubt_is_not_made_again(database, postgres, postgres_url):
    runs = []

    def lose_the_connection(db):
        runs.append(add_the_next(db))
        postgres.cut_connections(postgres_url)

    with pytest.raises(DatabaseUnavailable):
        await database.write(lose_the_connection)
    assert len(runs) == 1


@pytest.mark.parametrize("conflict", ["deadlock_detected", "serialization_failure"])
async def test_the_loser_of_a_conflict_is_run_again(database, conflict):
    faults = [f"DO 'BEGIN RAISE {conflict}; END'"] * 2

    def change(db):
        add_the_next(db)
        if faults:
            db.exec_driver_sql(faults.pop())

    await database.write(change)
    assert await database.read(lambda db: db.scalar(COUNT)) == 1


async def test_a_write_that_the_server_has_aborted_is_never_called_done(database):
    def overlook_an_error(db):
        add_the_next(db)
        with suppress(DBAPIError):
            db.exec_driver_sql("SELECT 1 / 0")

    with pytest.raises(RuntimeError, match="had failed"):
        await database.write(overlook_an_error)


async def test_a_statement_that_overruns_is_ended(database, postgres_url, monkeypatch):
    monkeypatch.setattr(backend, "STATEMENT_SECS", 0.5)
    monkeypatch.setattr(backend, "SILENCE_SECS", 60)
    with (
        closing(Database(postgres_url)) as hasty,
        pytest.raises(DatabaseUnavailable, match="statement timeout"),
    ):
        await hasty.read(ask("SELECT pg_sleep(100)"))


async def test_a_silent_server_fails_everybody_who_waits_for_it_at_once(database, monkeypatch):
    session = await database.write(ask("SELECT pg_backend_pid()"))
    os.kill(session, signal.SIGSTOP)
    try:
        with monkeypatch.context() as hasty:
            hasty.setattr(backend, "STATEMENT_SECS", 0.5)
            hasty.setattr(backend, "SILENCE_SECS", 0.5)
            writes = [database.write(add_the_next) for _ in range(3)]
            outcomes = await asyncio.gather(*writes, return_exceptions=True)
    finally:
        os.kill(session, signal.SIGCONT)
    assert [outcome.reason for outcome in outcomes] == ["the server does not answer"] * 3
    assert await database.write(lambda db: db.scalar(COUNT)) == 0


async def test_a_writer_that_freezes_loses_its_turn(database, postgres_url, monkeypatch):
    frozen, thawed = threading.Event(), threading.Event()

    def freeze(db):
        add_the_next(db)
        frozen.set()
        thawed.wait(60)

    with closing(Database(postgres_url)) as other:
        with monkeypatch.context() as hasty:
            hasty.setattr(backend, "IDLE_WRITE_SECS", 0.5)
            stuck = asyncio.create_task(other.write(freeze))
            await asyncio.to_thread(frozen.wait, 60)
        await database.write(add_the_next)
        thawed.set()
        with pytest.raises(DatabaseUnavailable):
            await stuck
    assert await database.read(lambda db: db.scalar(COUNT)) == 1


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("postgres://piecework:hunter2@{at}/postgres", "password authentication failed"),
        ("postgresql://piecework@{at}/postgres?password=hunter2", "password authentication"),
        ("postgresql://piecework:x@hunter2@{at}/postgres", "write @ as %40"),
        ("postgresql://piecework:hunter2/x@{at}/postgres", "/ as %2F"),
        ("postgresql://piecework:hunter2%zz@{at}/postgres", "% as %25"),
        ("postgresql://127.0.0.1:hunter2", "must be postgresql://"),
        ("postgresql://piecework:hunter2@{at}/postgres?colour=red", "libpq's parameters"),
    ],
)
async def test_a_password_is_in_no_error_log_or_repr(postgres, caplog, url, reason):
    settings = NodeSettings(database=url.format(at=f"127.0.0.1:{postgres.port}"))
    with (
        pytest.raises(StoreError, match=reason) as refusal,
        closing(Database(settings.database)) as database,
    ):
        await database.open(1, "0xa")
    assert "hunter2" not in f"{refusal.value!r} {caplog.text} {settings!r}"
    assert refusal.value.__cause__ is None


async def test_a_database_that_cannot_hold_every_text_is_refused(postgres):
    url = postgres.new_database("TEMPLATE template0 ENCODING 'LATIN1' LOCALE_PROVIDER libc")
    with closing(Database(url)) as database, pytest.raises(StoreError, match="ENCODING 'UTF8'"):
        await database.open(1, "0xa")


def test_a_missing_driver_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, backend.__name__)
    with pytest.raises(StoreError, match="extra `postgres`"):
        Database("postgresql:///piecework")


async def test_a_node_answers_503_while_its_server_is_down_and_then_goes_on(
    chain, tmp_path, postgres, postgres_url, caplog
):
    node = NodeUnderTest(chain, tmp_path / "node", postgres_url)
    await node.start()
    try:
        customer = Customer(node, chain.wallet("client"))
        job_id, later = await customer.post(designated=0), await customer.order(designated=0)
        await asyncio.to_thread(postgres.stop, "immediate")
        await chain.mine()

        read = await node.http.get(f"/evm/jobs/{job_id}")
        assert refusal_of(read) in {(503, "database_unavailable"), (503, "database_unreachable")}
        for refused in (read, await customer.submit(later)):
            assert (refused.status_code, refused.headers["x-vorq-retryable"]) == (503, "true")
        assert (await node.http.get("/jobs")).status_code == 503

        async def is_taken():
            return (await customer.submit(later)).is_success

        await asyncio.to_thread(postgres.start)
        await eventually(is_taken, timeout=60)
        listed = [job["job_id"] for job in (await node.get("/evm/jobs"))["jobs"]]
        assert listed == [job_id, later.job_id]
        assert postgres.password not in caplog.text
    finally:
        await node.stop()
        await node.http.aclose()


def answers(db):
    """What the listings, the polls and the dashboard find, before and after a reorg."""
    found = []
    for state in (None, *State):
        for number, matching in enumerate(list(filters_in(state))[::3]):
            try:
                found.append(page(matching, newest_first=number % 2 == 1, offset=2)(db))
            except SearchTooWide as refusal:
                found.append(refusal.split_at)
            if state is State.OPEN:
                found.append(job_queries.open_jobs(db, replace(matching, slas=(3600,)), NOW, 5))

    db.execute(insert(checkpoints), {"block": _history.NEWEST_BLOCK, "hash": ""})
    tallies = summary.advance(db).summary
    for search in (
        *(JobSearch(outcome) for outcome in (None, "open", "expired", "settled")),
        JobSearch(model_ids=[2], provider_id=1, owner=HEAVY),
        JobSearch(id_prefix="0xa"),
    ):
        found.append(search_queries.find_jobs(db, search, tallies, NOW, JobCursor(), 20))
    found += [tallies, search_queries.open_by_period(db, NOW, 60), job_queries.workloads(db, NOW)]
    index_queries.roll_back(db, RECENT_BLOCK)
    return [*found, job_queries.commitments(db, HEAVY, NOW, ()), totals.of_owner(db, HEAVY)]


async def test_every_query_finds_what_it_finds_on_sqlite(tmp_path, postgres_url, monkeypatch):
    monkeypatch.setattr(job_queries, "MAX_EXAMINED", 100)
    _history.seed(tmp_path / "node.db", 600, NOW, recent=200)
    await _history.copy_to(tmp_path / "node.db", postgres_url)
    with closing(Database(sqlite_url(tmp_path / "node.db"))) as file:
        expected = await file.write(answers)
    with closing(Database(postgres_url)) as server:
        assert await server.write(answers) == expected
    assert any(isinstance(answer, int) for answer in expected)
