import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from piecework.protocol.errors import PieceworkError
from piecework.runtime.sqlite import SqliteFile, bind_owner

SCHEMA = "CREATE TABLE IF NOT EXISTS owner (name TEXT);"
FILE = SqliteFile([SCHEMA], PieceworkError, "Delete it.")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


def rename(db):
    db.execute("UPDATE owner SET name = name || '!'")


def test_a_file_with_no_version_keeps_its_rows_and_is_migrated_once(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(SCHEMA + "INSERT INTO owner VALUES ('a');")
    for _ in range(2):
        with closing(replace(FILE, migrations=[SCHEMA, rename]).open(path)) as db:
            assert bind_owner(db, "owner", ("b",)) == ("a!",)
            assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    with pytest.raises(PieceworkError, match="has format 2, which is newer"):
        FILE.open(path)


@pytest.mark.parametrize("options", [{}, {"isolation_level": None}])
def test_a_failed_migration_changes_nothing(path, options):
    with closing(FILE.open(path, **options)) as db:
        assert bind_owner(db, "owner", ("a",)) == ("a",)
    with pytest.raises(PieceworkError, match="syntax error"):
        replace(FILE, migrations=[SCHEMA, "DROP TABLE owner; oops"]).open(path, **options)
    with closing(FILE.open(path)) as db:
        assert bind_owner(db, "owner", ("b",)) == ("a",)


def test_a_damaged_file_is_named_with_the_advice(path):
    path.write_text("x" * 4096)
    with pytest.raises(PieceworkError, match=r"state.db cannot be used \(.*\)\. Delete it\."):
        FILE.open(path)


def test_a_locked_file_keeps_others_out_until_it_is_closed(path):
    locked = replace(FILE, if_locked="{path} is in use.", application_id=7)
    with closing(locked.open(path)), pytest.raises(PieceworkError, match=r"state\.db is in use"):
        locked.open(path)
    locked.open(path).close()


def test_another_programs_database_is_left_untouched(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE theirs (x)")
    before = path.read_bytes()
    with pytest.raises(PieceworkError, match="belongs to another program"):
        replace(FILE, application_id=7).open(path)
    assert path.read_bytes() == before
