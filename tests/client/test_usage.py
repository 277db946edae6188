"""`piecework usage` adds up to what the wallet paid."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing

import pytest

from piecework import AsyncClient
from piecework.cli import main
from piecework.client.channels.closing import ChannelStatus
from piecework.client.channels.ledger import ChainLedger
from piecework.client.channels.usage import reconciled
from piecework.client.usage import UsageRow, day_of, grouped
from piecework.keys.accounts import default_dev_dir


async def test_usage_adds_up_to_what_the_wallet_paid(
    node, channel_worker, tmp_path, monkeypatch, capsys
):
    usdc, address = node.chain.contracts.usdc, node.chain.wallet("client").address
    before = await usdc.read("balanceOf", address)
    async with AsyncClient(node.deployment) as client:
        job = await client.chat("Hi", "chat")
        calls = [await client.chat("Hi", "chat", payment="channel") for _ in range(2)]
        await client.close_channels()
    paid = before - await usdc.read("balanceOf", address)

    node.deployment.save(deployment := tmp_path / "deployment.json")
    monkeypatch.setenv("PIECEWORK_DEPLOYMENT", str(deployment))

    async def usage(*options):
        capsys.readouterr()
        assert await asyncio.to_thread(main, ["usage", *options]) == 0
        return capsys.readouterr().out

    report = json.loads(await usage("--json"))
    rows = {row["kind"]: row for row in report["rows"]}
    assert report["total"] == paid
    assert rows.keys() == {"job", "call", "deposit_fee"}
    assert (rows["job"]["cost"], rows["job"]["model"]) == (job.cost, "chat")
    call = rows["call"]
    assert call["cost"] + rows["deposit_fee"]["cost"] == sum(each.cost for each in calls)
    assert (call["model"], call["provider"], call["requests"]) == ("chat", 1, 2)
    assert call["day"] in (day_of(time.time()), day_of(time.time() - 120))
    assert (await usage("--by", "model")).splitlines()[1].split()[:2] == ["chat", "3"]
    assert json.loads(await usage("--since", "2999-01-01", "--json"))["rows"] == []

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-machine"))
    elsewhere = json.loads(await usage("--json"))
    assert (elsewhere["total"], elsewhere["rows"][-1]["kind"]) == (paid, "unrecorded")


async def test_the_logs_are_searched_only_for_deposits_that_are_not_on_record(
    node, channel_worker, monkeypatch
):
    read_logs, starts = ChainLedger._logs, []

    async def noting_the_start(ledger, contract, topics, first=0):
        starts.append(first)
        return await read_logs(ledger, contract, topics, first)

    async def deposits_and_searches(change=""):
        [path] = default_dev_dir().parent.rglob("usage.db")
        with closing(sqlite3.connect(path)) as db:
            db.executescript(change)
        starts.clear()
        async with AsyncClient(node.deployment) as client:
            fees = sum(row.cost for row in await client.usage() if row.kind == "deposit_fee")
        return fees / 30_000, ["recent" if first else "all" for first in starts]

    async def deposit():
        async with AsyncClient(node.deployment) as client:
            await client.chat("Hi", "chat", payment="channel")
            await client.close_channels()

    monkeypatch.setattr(ChainLedger, "_logs", noting_the_start)
    await deposit()
    as_format_1 = "DROP TABLE deposit_fees; PRAGMA user_version = 1;"
    assert await deposits_and_searches(as_format_1) == (1, ["all"])
    assert await deposits_and_searches() == (1, [])
    await deposit()
    assert await deposits_and_searches() == (2, ["recent"])
    lose_the_first = "DELETE FROM deposit_fees WHERE block = (SELECT min(block) FROM deposit_fees)"
    assert await deposits_and_searches(lose_the_first) == (2, ["recent", "all"])


@pytest.mark.parametrize(
    ("state", "spent", "total"),
    [("open", 7, 10), ("closing", 7, 10), ("closed", 7, 7), ("open", 10, 10), ("open", 12, 12)],
)
def test_a_charge_counts_until_its_channel_closes_without_it(state, spent, total):
    channel = ChannelStatus("0x01", 1, "0x02", state, spent, 0, None)
    rows = reconciled(channel, [UsageRow("2030-01-01", "chat", 1, "call", 10)])
    assert grouped(rows, ["provider"]) == [UsageRow(None, None, 1, None, total)]
