"""The database's format, whose it is, and what it promises on SQLite and PostgreSQL alike."""

import asyncio
import json
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import bindparam, func, insert, select, update

from piecework import AsyncAutomations
from piecework.node import app  # noqa: F401 (it imports every table)
from piecework.node.db.bulk import execute_many
from piecework.node.db.columns import metadata
from piecework.node.db.database import Database, DatabaseUnavailable, StoreError, sqlite_url
from piecework.node.relay.tables import outbox, sender_journal
from piecework.node.settings import NodeSettings
from piecework.protocol.errors import InvalidInput
from tests.node.batches.test_batches import Batch, codes, create
from tests.support.contracts import counting
from tests.support.node import NodeUnderTest, ok


def run(statement):
    return lambda db: db.exec_driver_sql(statement).close()


@pytest.fixture
def url(tmp_path, database_url):
    return database_url or sqlite_url(tmp_path / "a 100% odd?.db")


@pytest.fixture
async def database(url):
    with closing(Database(url)) as database:
        await database.open(1, "0xa")
        yield database


async def open_and(url, change=lambda db: None, *, chain_id=1, registry="0xa"):
    with closing(Database(url)) as database:
        await database.open(chain_id, registry)
        return await database.write(change)


@pytest.mark.both_databases
async def test_the_migrations_build_the_schema(url):
    def differences(db):
        return compare_metadata(MigrationContext.configure(db), metadata)

    assert await open_and(url, differences) == []


@pytest.mark.both_databases
async def test_a_database_is_never_used_against_another_deployment(url):
    await open_and(url)
    for other in ({"chain_id": 2}, {"registry": "0xb"}):
        with pytest.raises(StoreError, match="belongs to registry 0xa on chain 1"):
            await open_and(url, **other)
    await open_and(url)


@pytest.mark.both_databases
async def test_a_database_from_a_newer_release_is_refused(url):
    await open_and(url, run("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StoreError, match="from a newer piecework"):
        await open_and(url)


async def test_a_file_that_is_not_a_database_is_left_alone(tmp_path):
    (tmp_path / "node.db").write_text("my notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        await open_and(sqlite_url(tmp_path / "node.db"))
    assert (tmp_path / "node.db").read_text() == "my notes " * 100


async def test_two_nodes_cannot_share_a_folder(node):
    second = NodeUnderTest(node.chain, node.folder)
    with pytest.raises(StoreError, match="Another node is using"):
        await second.start()
    await second.http.aclose()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("database", "mysql://user:hunter2@host/db", "sqlite:///PATH"),
        ("database", "sqlite:///:memory:", "must be a file"),
        ("blobs", "ftp://user:hunter2@host", "must be in a folder"),
        ("retention_days", "0", "PIECEWORK_RETENTION_DAYS"),
        ("model_hints", "{chat", "PIECEWORK_MODEL_HINTS is wrong: it is not JSON"),
        ("model_hints", '{"chat": {"modality": "sound"}}', "PIECEWORK_MODEL_HINTS.*'text'"),
    ],
)
def test_a_bad_setting_is_named_and_not_repeated(monkeypatch, name, value, reason):
    monkeypatch.setenv(f"PIECEWORK_{name.upper()}", value)
    with pytest.raises(InvalidInput, match=reason) as refusal:
        NodeSettings.from_environment()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.both_databases
@pytest.mark.parametrize("count", [1, 127, 128, 257])
async def test_many_rows_at_once_are_stored_as_a_few_are(url, count):
    rows = [
        {"id": f"{n:03}", "position": n, "kind": "post", "args": (n, b"\0"), "escrow": 2**n - 1}
        | {"prepaid": [True, False, None][n % 3]}
        for n in range(count)
    ]

    def store(db):
        execute_many(db, insert(outbox), rows)
        rename = update(outbox).where(outbox.c.id == bindparam("key"))
        execute_many(db, rename, [{"key": row["id"], "kind": "claim"} for row in rows])
        return db.execute(select(*outbox.c[tuple(rows[0])]).order_by(outbox.c.id)).mappings().all()

    expected = [row | {"kind": "claim", "args": list(row["args"])} for row in rows]
    assert await open_and(url, store) == expected


def queued(name, **values):
    return {"id": name, "position": 0, "kind": "post", "args": [], "escrow": None} | values


@pytest.mark.both_databases
async def test_any_text_and_number_comes_back_whole_and_sorts_by_its_bytes(database):
    texts = ["", "\0", "\0\1", "\1", "\1\1", "\1\2", "%_\\", "0x10", "0x9", "0xaa", "0xff", "é😀"]
    amounts = [0, 1, 9, 10, 99, 100, 2**32, 2**63, 2**64, 10**77, 2**255, 2**256 - 1]
    rows = [queued(t, escrow=n, position=2**63 - 1) for t, n in zip(texts, amounts, strict=True)]
    await database.write(lambda db: db.execute(insert(outbox), rows[::-1]))

    def found(query):
        return database.read(lambda db: db.scalars(query).all())

    row, ids = outbox.c, select(outbox.c.id)
    assert await found(ids.order_by(row.id)) == texts
    assert await found(select(row.escrow).order_by(row.escrow)) == sorted(amounts)
    assert await found(ids.where(row.escrow > 10**77)) == ["é😀"]
    assert await found(ids.where(row.id.in_(["\0", "\0\0"]))) == ["\0"]
    assert await found(ids.where(row.id.contains("_\\", autoescape=True))) == ["%_\\"]
    assert await found(ids.where(func.length(row.id) > 2**40).offset(2**53)) == []


@pytest.mark.both_databases
async def test_a_read_sees_one_snapshot_and_holds_up_no_write(database):
    begun, written = threading.Event(), threading.Event()
    count = select(func.count()).select_from(outbox)

    def count_twice(db):
        before = db.scalar(count)
        begun.set()
        assert written.wait(60)
        return before, db.scalar(count)

    reading = asyncio.create_task(database.read(count_twice))
    await asyncio.to_thread(begun.wait, 60)
    await database.write(lambda db: db.execute(insert(outbox), queued("a")))
    written.set()
    assert await reading == (0, 0)
    assert await database.read(lambda db: db.scalar(count)) == 1


@pytest.mark.both_databases
async def test_a_full_disk_is_an_outage_that_undoes_the_write_and_passes(database):
    # No test can fill the server's disk, so there it raises what it would.
    fill = "DO 'BEGIN RAISE disk_full; END'" if database.shared else "PRAGMA max_page_count = 1"

    def save(db, disk):
        db.execute(insert(sender_journal), {"key": "small", "record": ""})
        run(disk)(db)
        db.execute(insert(sender_journal), {"key": "large", "record": "x" * 100_000})

    with pytest.raises(DatabaseUnavailable, match="full"):
        await database.write(save, fill)
    assert await database.read(lambda db: db.execute(select(sender_journal)).all()) == []
    assert ("full" in database.fault, database.failures) == (True, 1)

    await database.write(save, "SELECT 1" if database.shared else "PRAGMA max_page_count = 99999")
    assert database.fault is None


@pytest.mark.both_databases
async def test_no_text_or_number_from_a_caller_or_the_chain_upsets_the_database(node, customer):
    odd = "a\0b\1"
    token = SimpleNamespace(address=node.deployment.contracts.usdc)
    async with AsyncAutomations(node.deployment) as owner:
        await owner.create(counting(token, name=odd))
    await node.sync()
    name = (await node.get("/v1/automations/1"))["name"]
    assert name == "a\ufffdb\1"
    assert "/automations/1" in (await node.http.get("/automations", params={"q": name})).text

    order = json.dumps({"url": odd, odd: "\ud800"})
    batch = await Batch.of(customer, [order, '"\\ud800"', odd], metadata={odd: odd})
    done, _, errors = await batch.finished()
    assert (done["metadata"], len(codes(errors))) == ({odd: odd}, 3)

    form = (
        b'--x\r\ncontent-disposition: form-data; name="purpose"\r\n\r\nresult\r\n--x\r\n'
        b'content-disposition: form-data; name="file"; filename="a\0\xff"\r\n\r\nabc\r\n--x--\r\n'
    )
    headers = customer._headers | {"content-type": "multipart/form-data; boundary=x"}
    file = ok(await node.http.post("/v1/files", content=form, headers=headers))
    assert ok(await customer.request("GET", f"/v1/files/{file['id']}"))["filename"][:2] == "a\0"

    statuses = {(await create(customer, odd)).status_code}
    for path in ("/v1/files/", "/v1/batches/", "/v1/batches?after=", "/automations?q=", "/jobs?q="):
        for text in ("%00", "%ED%A0%80%FF"):
            statuses.add((await customer.request("GET", path + text)).status_code)
    for path in (
        *(f"/evm/jobs?{name}=" for name in ("offset", "model", "provider", "posted_after")),
        *("/v1/automations/", "/v1/automations?offset=", "/automations?before=", "/automations/"),
    ):
        for number in (2**31, 2**53 - 1, 2**64):
            statuses.add((await node.http.get(f"{path}{number}")).status_code)
    assert statuses <= {200, 400, 404}
