"""The database's format, and whose it is."""

import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import bindparam, insert, select, update

from piecework.node.settings import NodeSettings
from piecework.node.store.bulk import execute_many
from piecework.node.store.database import Database, StoreError, sqlite_url
from piecework.node.store.schema import metadata, outbox
from piecework.protocol.errors import InvalidInput
from tests.support.node import NodeUnderTest


async def open_and(path, query=lambda db: None, *, chain_id=1, registry="0xa"):
    with closing(Database(sqlite_url(path))) as database:
        await database.open(chain_id, registry)
        return await database.read(query)


async def test_the_migrations_build_the_schema(tmp_path):
    def differences(db):
        return compare_metadata(MigrationContext.configure(db), metadata)

    assert await open_and(tmp_path / "a 100% odd?.db", differences) == []


@pytest.mark.parametrize("other", [{"chain_id": 2}, {"registry": "0xb"}])
async def test_a_database_is_never_used_against_another_deployment(tmp_path, other):
    await open_and(tmp_path / "node.db")
    await open_and(tmp_path / "node.db")
    with pytest.raises(StoreError, match="belongs to registry 0xa on chain 1"):
        await open_and(tmp_path / "node.db", **other)


async def test_a_database_from_a_newer_release_is_refused(tmp_path):
    await open_and(tmp_path / "node.db")
    with closing(sqlite3.connect(tmp_path / "node.db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="from a newer piecework"):
        await open_and(tmp_path / "node.db")


async def test_a_file_that_is_not_a_database_is_left_alone(tmp_path):
    (tmp_path / "node.db").write_text("my notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        await open_and(tmp_path / "node.db")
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


@pytest.mark.parametrize("count", [99, 100])
async def test_many_rows_at_once_are_stored_as_a_few_are(tmp_path, count):
    rows = [
        {"id": f"{n:03}", "position": n, "kind": "post", "args": (n, b"\0"), "escrow": 2**n}
        | {"prepaid": [True, False, None][n % 3]}
        for n in range(count)
    ]

    def store(db):
        execute_many(db, insert(outbox), rows)
        rename = update(outbox).where(outbox.c.id == bindparam("key"))
        execute_many(db, rename, [{"key": row["id"], "kind": "claim"} for row in rows])
        return db.execute(select(*outbox.c[tuple(rows[0])]).order_by(outbox.c.id)).mappings().all()

    expected = [row | {"kind": "claim", "args": list(row["args"])} for row in rows]
    assert await open_and(tmp_path / "node.db", store) == expected
