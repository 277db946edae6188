"""A copy of a database never deletes the original's blobs."""

import json
import shutil
from contextlib import closing

import pytest

from piecework.node.blobs.pairing import pairing_queries
from piecework.node.db.database import Database
from piecework.node.settings import NodeSettings
from piecework.ops.backup import back_up, restore
from tests.support.node import DAY

OLD, NEW = b"stored before the copy", b"stored after it"


@pytest.fixture
def database_url():
    """These copy SQLite's file."""


async def assert_it_deletes_nothing(copy, original, caplog):
    await original.put(NEW)
    for days in (1, 99):
        await copy.collect(after=days * DAY)
    assert [await original.get(OLD), await original.get(NEW)] == [OLD, NEW]
    assert "PIECEWORK_ADOPT_BLOBS" in caplog.text


async def test_a_copied_file_deletes_nothing_until_it_adopts_the_store(
    start, new_location, tmp_path, caplog
):
    location = new_location()
    await (original := await start(location)).put(OLD)
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    await assert_it_deletes_nothing(await start(location, home="copy"), original, caplog)

    heir = await start(location, home="copy", adopt_blobs=True)
    await original.collect(after=DAY)
    assert len(await heir.keys()) == 2
    await heir.collect(after=99 * DAY)
    assert await heir.keys() == []


async def test_a_restored_backup_deletes_nothing_in_a_store_that_is_in_use(
    start, new_location, tmp_path, caplog
):
    settings = NodeSettings(blobs=new_location())
    await (original := await start(settings.blobs)).put(OLD)
    back_up(settings, tmp_path / "one", tmp_path / "backup", lambda _: None)
    await restore(tmp_path / "backup", settings, tmp_path / "copy", lambda _: None)
    await assert_it_deletes_nothing(await start(settings.blobs, home="copy"), original, caplog)


async def test_a_backup_that_is_restored_into_a_new_store_collects_there(
    start, new_location, tmp_path
):
    await (await start(None)).put(OLD)
    back_up(NodeSettings(), tmp_path / "one", tmp_path / "backup", lambda _: None)
    settings = NodeSettings(blobs=new_location())
    await restore(tmp_path / "backup", settings, tmp_path / "copy", lambda _: None)
    restored = await start(settings.blobs, home="copy")
    await restored.collect(after=DAY)
    assert await restored.keys() == []


async def test_a_copy_of_the_whole_folder_collects_in_its_own_store(start, tmp_path):
    await (original := await start(None)).put(OLD)
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    await (copy := await start(None, home="copy")).collect(after=DAY)
    assert (await copy.get(OLD), await original.get(OLD)) == (None, OLD)


async def test_a_clone_that_looks_like_the_original_is_known_by_being_behind(
    start, tmp_path, caplog
):
    await (original := await start(str(tmp_path / "b"))).put(OLD)
    # As when the original, on a disk of the same layout, has collected once more.
    claim = json.loads((path := tmp_path / "b" / "collector.json").read_text())
    path.write_text(json.dumps(claim | {"collections": claim["collections"] + 1}))
    await assert_it_deletes_nothing(original, original, caplog)


async def test_a_store_that_0_2_0_used_is_not_taken_by_whoever_comes_first(start, tmp_path, caplog):
    await (original := await start(str(tmp_path / "b"))).put(OLD)
    (tmp_path / "b" / "collector.json").unlink()
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    await assert_it_deletes_nothing(await start(str(tmp_path / "b"), home="copy"), original, caplog)


async def test_two_databases_on_one_server_are_told_apart(postgres):
    def without_privileges(db):
        db.exec_driver_sql("SET LOCAL ROLE pg_signal_backend")
        return pairing_queries.location(db)

    async def location(url):
        with closing(Database(url)) as database:
            return await database.read(without_privileges)

    one, another = postgres.new_database(), postgres.new_database()
    assert await location(one) == await location(one) != await location(another)
