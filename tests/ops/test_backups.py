"""A backup of a running node comes back whole, and an old one has nothing paid for twice."""

import asyncio
import json
import re
import shutil
import stat
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from piecework.node.db.database import Database, require_state_moved, revision_of, sqlite_url
from piecework.protocol.ids import cid_of
from piecework.protocol.wire.base import MAX_SMALL_BLOB_BYTES
from tests.cli.invoke import Cli
from tests.node.batches.test_batches import Batch, calls_of, codes, jobs_on_chain, orders
from tests.node.indexer.test_index import assert_equals_a_fresh_sync
from tests.node.key_escrow.test_key_escrow import opened, release, sealed_to_the_node
from tests.support.node import HOUR, Customer, NodeUnderTest, ScriptedProvider, ok, wire
from tests.support.waiting import eventually
from tests.upgrade.saved import unpack

ROOT = Path(__file__).parents[2]
LARGE = b"x" * (MAX_SMALL_BLOB_BYTES + 1)


@pytest.fixture
def cli(chain, tmp_path, monkeypatch, capsys):
    return Cli(chain.deployment, tmp_path, monkeypatch, capsys)


@pytest.fixture
async def node(chain, tmp_path):
    """Not yet started. Its --dir is `tmp_path`."""
    node = NodeUnderTest(chain, tmp_path / "node")
    yield node
    await node.stop()
    if node.http is not None:
        await node.http.aclose()


async def sent_by_the_relayer(chain):
    address = chain.wallet("relayer").address
    return int(await chain.rpc.call("eth_getTransactionCount", address, "pending"), 16)


async def work_past_a_backup(node, back_up, **settings):
    """The backup has an order in flight, and a batch of five lines that has posted two. Afterwards
    the order is mined, and the batch posts two more and is cancelled."""
    await node.start(max_open_orders=2, **settings)
    chain = node.chain
    customer, payer = Customer(node, chain.wallet("client")), await node.new_customer()
    provider = await ScriptedProvider(node, chain.wallet("provider")).open_shop()
    sealed = await sealed_to_the_node(node, customer)
    escrowed, done = await customer.post(sealed=sealed, designated=0), await customer.post()
    await asyncio.gather(provider.claim(escrowed), provider.claim(done))
    await provider.settle(done, LARGE)
    lines = await orders(payer, 5)
    batch, line_ids = await Batch.of(payer, lines), [line.job_id for line in lines]
    await jobs_on_chain(node, 4)
    await eventually(lambda: node.outbox.queued == 0, timeout=60)

    async def is_in_flight():
        return await sent_by_the_relayer(chain) > sent

    sent = await sent_by_the_relayer(chain)
    await chain.automine(False)
    in_flight = asyncio.create_task(customer.post())
    await eventually(is_in_flight, timeout=60)
    await back_up()
    await chain.mine()
    await chain.automine(True)
    await in_flight

    await provider.send_many([await provider.claim_op(job_id) for job_id in line_ids[:2]])
    await jobs_on_chain(node, 7)
    ok(await batch.cancel())
    await provider.send_many([await provider.claim_op(job_id) for job_id in line_ids[2:4]])
    await provider.send_many([await provider.settle_op(job_id) for job_id in line_ids[:3]])
    await provider.settle(line_ids[3], LARGE + b"later")
    await node.stop()
    return SimpleNamespace(**locals())


async def assert_it_goes_on(node, past, tmp_path, **settings):
    sent = await sent_by_the_relayer(node.chain)
    await node.start(**settings)

    async def only_the_unposted_line_is_open():
        counts = (await past.batch.read())["request_counts"]
        return (counts["completed"], counts["failed"]) == (4, 0)

    await eventually(only_the_unposted_line_is_open, timeout=60)
    assert (await node.http.get(f"/ipfs/{cid_of(LARGE)}")).content == LARGE
    released = await release(past.provider, past.escrowed, past.sealed)
    assert opened(past.sealed, released) == b"the task"
    assert await sent_by_the_relayer(node.chain) == sent
    await past.provider.settle(past.escrowed)

    await node.chain.advance(HOUR + 120)
    await node.sync()
    done, output, errors = await past.batch.finished()
    assert [row["vorq"]["job_id"] for row in output] == past.line_ids[:4]
    assert (done["status"], codes(errors)) == ("completed", ["node_restored"])
    assert await sent_by_the_relayer(node.chain) == sent + 1
    await assert_equals_a_fresh_sync(node, tmp_path)


@pytest.mark.both_databases
async def test_an_old_backup_is_restored_and_nothing_is_paid_for_twice(
    database_url, node, cli, tmp_path
):
    backup = tmp_path / "backups" / "monday"
    past = await work_past_a_backup(node, lambda: cli.json("backup", backup, "--dir", tmp_path))
    assert stat.S_IMODE(backup.stat().st_mode) == 0o700
    assert list(backup.parent.iterdir()) == [backup]
    shutil.rmtree(node.folder)

    moved = ("--database", database_url) if database_url else ()
    restored = await cli.json("restore", backup, "--dir", tmp_path, *moved)
    assert (restored["operations_dropped"], restored["batches_stopped"]) == (1, 1)
    again = await cli.error("restore", backup, "--dir", tmp_path, *moved)
    assert ("Name an empty one" if database_url else "never overwritten") in again

    await assert_it_goes_on(node, past, tmp_path, database=database_url)
    assert (await node.http.get(f"/ipfs/{cid_of(LARGE + b'later')}")).status_code == 404
    assert (await Batch.of(past.payer, ["{}"])).created["status"] == "validating"
    assert "Stop it first" in await cli.error("restore", "--in-place", "--dir", tmp_path, *moved)


async def test_a_line_that_is_posted_after_a_restore_is_reported_with_its_job(
    node, cli, tmp_path, monkeypatch
):
    """The old node may have sent it, and then a pool, a reorg or anybody else can post it."""
    backup = tmp_path / "backup"
    past = await work_past_a_backup(node, lambda: cli.json("backup", backup, "--dir", tmp_path))
    shutil.rmtree(node.folder)
    await cli.json("restore", backup, "--dir", tmp_path)
    noted = calls_of(monkeypatch, "note_outcomes")
    await node.start()
    await eventually(lambda: noted, timeout=60)
    ok(await past.payer.request("POST", "/v1/jobs", json=wire(past.lines[4])))
    await past.provider.claim(past.line_ids[4])
    await past.provider.settle(past.line_ids[4])
    _, output, errors = await past.batch.finished()
    assert ([row["vorq"]["job_id"] for row in output], errors) == (past.line_ids, [])


async def test_a_copy_that_is_started_as_it_is_sends_no_mined_operation_again(node, cli, tmp_path):
    backup = tmp_path / "backup"
    past = await work_past_a_backup(node, lambda: cli.json("backup", backup, "--dir", tmp_path))
    shutil.rmtree(node.folder)
    backup.rename(node.folder)

    # It does post the line that was cancelled since the backup, which `restore` would prevent.
    sent = await sent_by_the_relayer(node.chain)
    await node.start()
    await jobs_on_chain(node, 8)
    await past.provider.settle(past.escrowed)
    assert await sent_by_the_relayer(node.chain) == sent + 2
    await assert_equals_a_fresh_sync(node, tmp_path)


async def test_a_node_does_not_leave_its_state_behind_for_an_empty_postgresql(
    postgres_url, node, cli, tmp_path
):
    await require_state_moved(postgres_url, node.folder)  # A new node has none.
    await node.start()
    await node.stop()
    where = ("--dir", tmp_path, "--database", postgres_url)

    assert "`piecework restore --database`" in await cli.error("node", *where, "--port", 0)

    await cli.json("backup", tmp_path / "backup", "--dir", tmp_path)
    await cli.json("restore", tmp_path / "backup", *where)
    await require_state_moved(postgres_url, node.folder)


async def test_the_manuals_recipe_restores_postgresql_beside_a_bucket(
    postgres, postgres_url, s3, node, cli, tmp_path, monkeypatch
):
    manual = (ROOT / "docs" / "reference" / "storage.md").read_text()

    async def follow(program, url):
        (line,) = re.findall(rf"^{program} .*", manual, re.MULTILINE)
        environment = {"PATH": str(postgres.programs), "PIECEWORK_DATABASE": url}
        await asyncio.to_thread(
            subprocess.run, line, shell=True, cwd=tmp_path, env=environment, check=True
        )

    settings = {"database": postgres_url, "blobs": s3.new_bucket()}
    past = await work_past_a_backup(node, lambda: follow("pg_dump", postgres_url), **settings)
    shutil.rmtree(node.folder)

    settings["database"] = postgres.new_database()
    monkeypatch.setenv("PIECEWORK_DATABASE", settings["database"])
    in_place = ("restore", "--in-place", "--dir", tmp_path)
    assert "Restore the dump into it first" in await cli.error(*in_place)
    await follow("pg_restore", settings["database"])
    assert (await cli.json(*in_place))["batches_stopped"] == 1
    assert "pg_dump" in await cli.error("backup", tmp_path / "backup", "--dir", tmp_path)
    monkeypatch.delenv("PIECEWORK_DATABASE")

    await assert_it_goes_on(node, past, tmp_path, **settings)
    later = LARGE + b"later"
    assert (await node.http.get(f"/ipfs/{cid_of(later)}")).content == later
    elsewhere = ("--dir", tmp_path / "elsewhere", "--database", settings["database"])
    assert "Stop every process" in await cli.error("restore", "--in-place", *elsewhere)


@pytest.fixture
async def backup(cli, tmp_path):
    """Of a node that 0.1.0 left."""
    unpack(ROOT / "tests" / "upgrade" / "0.1.0", tmp_path / "old")
    made = await cli.json("backup", tmp_path / "backup", "--dir", tmp_path / "old")
    assert made["blob_files"] == 5
    return tmp_path / "backup"


async def test_a_damaged_backup_is_rejected_before_anything_is_written(backup, cli, tmp_path):
    blob = next((backup / "blobs").glob("*/*"))
    newer = json.dumps(json.loads((backup / "backup.json").read_text()) | {"format": 2})
    for path, content, reason in [
        (backup / "node.db", b"", "node.db is not as it was written"),
        (backup / "escrow-keys.json", None, "escrow-keys.json is not as it was written"),
        (blob, b"rot", f"{blob.name} is not as it was written"),
        (blob, None, "it has 4 of its 5 blobs"),
        (backup / "backup.json", None, "has no backup.json"),
        (backup / "backup.json", newer.encode(), "Upgrade piecework"),
    ]:
        whole = path.read_bytes()
        path.unlink() if content is None else path.write_bytes(content)
        assert reason in await cli.error("restore", backup, "--dir", tmp_path / "new")
        assert not (tmp_path / "new").exists()
        path.write_bytes(whole)
    assert (await cli("restore", backup, "--dir", tmp_path / "new")).status == 0


async def test_the_blobs_can_be_restored_into_a_bucket(backup, cli, tmp_path, s3):
    bucket = s3.new_bucket()
    await cli.json("restore", backup, "--dir", tmp_path / "new", "--blobs", f"{bucket}/node")
    listing = s3.ask("GET", bucket.removeprefix("s3:/"))
    files = {f"node/{path.relative_to(backup / 'blobs')}" for path in backup.glob("blobs/*/*")}
    assert set(re.findall("<Key>(.*?)</Key>", listing)) == files


async def test_escrow_keys_that_are_there_are_kept_beside_the_backups(backup, cli, tmp_path):
    folder = tmp_path / "old" / "node"
    ring = json.loads((path := folder / "escrow-keys.json").read_text())
    secrets = ["ab" * 32, *(key["secret"] for key in ring["keys"])]
    path.write_text(json.dumps(ring | {"keys": [{"secret": secrets[0], "made_at": 1}]}))
    (folder / "node.db").rename(folder / "node.db-wal")
    assert "node.db-wal exists" in await cli.error("restore", backup, "--dir", folder.parent)
    (folder / "node.db-wal").unlink()
    await cli.json("restore", backup, "--dir", folder.parent)
    assert [key["secret"] for key in json.loads(path.read_text())["keys"]] == secrets


async def test_no_backup_is_made_over_another_or_without_its_parts(backup, cli, tmp_path):
    old, other = ("--dir", tmp_path / "old"), tmp_path / "other"
    assert "exists already" in await cli.error("backup", backup, *old)
    assert "no database" in await cli.error("backup", other, "--dir", tmp_path / "nowhere")
    assert "no blobs" in await cli.error("backup", other, *old, "--blobs", tmp_path / "nowhere")
    (tmp_path / "old" / "node" / "node.db").write_text("my notes " * 100)
    assert "not a database" in await cli.error("backup", other, *old)
    assert [path.name for path in tmp_path.iterdir() if "other" in path.name] == []


@pytest.mark.both_databases
@pytest.mark.parametrize(("release", "revision"), [("0.1.0", "0001"), ("0.2.0", "0002")])
async def test_neither_backup_nor_restore_migrates(release, revision, database_url, cli, tmp_path):
    async def revision_in(folder, url=None):
        with closing(Database(url or sqlite_url(folder / "node.db"))) as database:
            return await database.read(revision_of)

    old, backup, new = (tmp_path / name for name in ("old", "backup", "new"))
    unpack(ROOT / "tests" / "upgrade" / release, old)
    await cli.json("backup", backup, "--dir", old)
    moved = ("--database", database_url) if database_url else ()
    await cli.json("restore", backup, "--dir", new, *moved)
    assert await revision_in(new / "node", database_url) == revision

    await cli.json("restore", "--in-place", "--dir", old)
    assert await revision_in(old / "node") == await revision_in(backup) == revision
