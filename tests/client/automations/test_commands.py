"""`piecework automation`, as it is typed."""

import json

import jsonschema
import pytest
import yaml

from piecework.chain.abi.calls import Call
from piecework.client.automations.safe_batch import checksum_of
from piecework.protocol.ids import checksummed, from_hex, keccak, to_hex
from tests.client.automations.world import ALICE, BOB, DAY, ETH, USDC, calling
from tests.support.commands import ROOT
from tests.support.contracts import deploy

TOP_UP = (ROOT / "examples" / "top-up.yaml", "--set", f"wallet={ALICE}")


@pytest.fixture
def saved(tmp_path):
    def save(job):
        (tmp_path / "job.json").write_text(json.dumps(job))
        return tmp_path / "job.json"

    return save


def essentials(report):
    return report["id"], report["status"], report["runs"], report["account"]


async def test_every_command_on_one_job_reports_its_id_status_runs_and_account(cli, chain, world):
    async def run(*arguments):
        return essentials(await cli.json("automation", *arguments))

    account = (await cli.json("automation", "account", "--salt", "gas"))["account"]
    fee = (await cli.json("automation", "estimate", *TOP_UP))["fee"]
    before = await world.tokens_of(chain.wallet("client").address)

    assert await run("create", *TOP_UP, "--salt", "gas") == (1, "pending", 0, account)
    assert before - await world.tokens_of(chain.wallet("client").address) == fee + 20 * 50_000
    assert await run("check", 1) == (1, "pending", 0, account)
    assert await run("execute", 1) == (1, "pending", 1, account)
    assert await run("wait", 1, "--runs", 1) == (1, "pending", 1, account)
    assert await run("update", 1, "--reward", "0.06", "--extend", "1d") == (
        1,
        "pending",
        1,
        account,
    )
    assert await run("update", 1, *TOP_UP, "--reward", "0.06") == (1, "pending", 1, account)
    await chain.advance(32 * DAY)
    assert await run("show", 1) == (1, "evicted", 1, account)
    assert await run("evict", 1) == (1, "evicted", 1, account)
    assert await cli.json("automation", "withdraw") == {"amount": 50_000 + 5_000}
    assert (await run("create", *TOP_UP))[0] == 2
    assert (await run("delete", 2))[:3] == (2, "cancelled", 0)


async def test_a_rejected_execute_says_why_and_check_shows_each_clause(cli, chain):
    await chain.set_coin(ALICE, ETH)
    await cli.json("automation", "create", *TOP_UP)

    assert "its condition is false" in await cli.error("automation", "execute", 1)
    report = await cli.json("automation", "check", 1)
    assert report["runnable"] is False
    assert [clause["holds"] for clause in report["conditions"][0]["clauses"]] == [False, True]
    assert f"= {ETH}" in (await cli("automation", "check", 1)).out


async def test_show_gives_the_runs_and_keeps_the_owners_text_as_text(cli, chain, saved):
    job = calling(await deploy(chain, "Counter"), "fail()", name="\x1b[2J[red]\nx")
    await cli.json("automation", "create", saved(job | {"on_failure": "fail"}))
    await cli.json("automation", "execute", 1)

    shown = (await cli("automation", "show", 1)).out
    assert "call 1 failed: always fails" in shown
    assert r"\x1b[2J[red]\nx" in shown
    assert "\x1b" not in shown + (await cli("automation", "list")).out


async def test_list_filters_by_owner_text_labels_and_status(cli, chain, world, owner, new_client):
    await owner.create(world.payment(name="Rent", description="The office", labels=["a", "b"]))
    await owner.delete((await owner.create(world.payment(name="Parent", labels=["a"]))).id)
    other = await chain.new_wallet(tokens=10 * USDC, coin=True)
    await new_client(key=other).create(world.payment(name="Rent"))

    for filters, ids in [
        ((), [2, 1]),
        (("--all",), [3, 2, 1]),
        (("--owner", other.address), [3]),
        (("--name", "RENT"), [2, 1]),
        (("--description", "office"), [1]),
        (("--label", "a", "--label", "b"), [1]),
        (("--label", "c"), []),
        (("--status", "cancelled"), [2]),
    ]:
        assert [each["id"] for each in await cli.json("automation", "list", *filters)] == ids

    rows = [line.split()[:3] for line in (await cli("automation", "list")).out.splitlines()]
    assert rows[1:] == [["2", "cancelled", "-"], ["1", "pending", "ok"]]


async def test_an_address_that_was_cut_short_is_told_its_length(cli):
    short = (TOP_UP[0], "--set", "wallet=0xa11ce")
    assert "0x and 40 hex digits" in await cli.error("automation", "check", *short)


async def test_reading_needs_no_key(cli, chain, world, owner, saved, tmp_path):
    await owner.create(world.payment())
    chain.deployment.model_copy(update={"accounts": {}}).save(tmp_path / "deployment.json")

    for command in (("show", 1), ("check", 1), ("list", "--all"), ("estimate", *TOP_UP)):
        assert (await cli("automation", *command)).status == 0
    assert "no key" in await cli.error("automation", "create", saved(world.payment()))


async def test_call_takes_a_function_and_its_arguments(cli, chain, world):
    account = (await cli("automation", "account")).out.strip()
    await world.mint(account, USDC)
    transfer = (world.usdc.address, "transfer(address,uint256)", BOB, "1e6")
    assert (await cli.json("automation", "call", *transfer))["account"] == account
    assert await world.tokens_of(BOB) == USDC


async def test_a_safes_files_do_the_same_as_the_commands(cli, chain, world, saved, monkeypatch):
    safe, other = await chain.new_wallet(tokens=10 * USDC, coin=True), await world.stand_in("Asset")
    await other.send("mint", safe.address, ETH)
    monkeypatch.setenv("PIECEWORK_KEY", "not a key")

    async def through_the_safe(*command):
        head = await chain.head()
        batch = await cli.json("automation", *command, "--from", safe.address, "--unsigned")
        assert await chain.head() == head
        assert batch["chainId"] == "31337"
        assert batch["meta"]["createdFromSafeAddress"] == checksummed(safe.address)
        assert batch["meta"].pop("checksum") == checksum_of(batch)
        for each in batch["transactions"]:
            call = Call(each["to"].lower(), from_hex(each["data"]), int(each["value"]))
            await chain.send(safe, call)

    funds = [(world.usdc.address, 2), (other.address, 1), ("native", 1)]
    job = world.payment(fund=[{"token": token, "amount": n} for token, n in funds])
    await through_the_safe("create", saved(job))
    await through_the_safe("update", 1, "--reward", "0.1")
    await through_the_safe(
        "call", world.usdc.address, "transfer(address,uint256)", BOB, "1", "--id", 1
    )
    assert await other.read("balanceOf", safe.address) == 0
    await through_the_safe("delete", 1)

    row = await world.registry.read("getJob", 1)
    assert (row[0], row[2], row[4]) == (4, safe.address, 2)
    assert (await world.tokens_of(BOB), await other.read("balanceOf", safe.address)) == (1, ETH)
    assert await world.usdc.read("allowance", safe.address, world.registry.address) == 0


async def test_a_safe_that_is_not_funded_yet_gets_its_file_and_a_warning(cli, tmp_path):
    file = tmp_path / "batch.json"
    done = await cli("automation", "create", *TOP_UP, "--from", BOB, "--unsigned", "--output", file)
    assert done.status == 0
    assert "holds 0 of the payment token" in done.err
    assert len(json.loads(file.read_text())["transactions"]) == 2


def test_the_checksum_is_the_transaction_builders():
    batch = {"version": "1.0", "meta": {"name": "any"}, "transactions": [{"to": "é"}, {"b": 1}]}
    text = '{["meta","transactions","version"]{["name"]null,},[{["to"]"é",},{["b"]1,}],"1.0",}'
    assert checksum_of(batch) == to_hex(keccak(text.encode()))


async def test_slips_are_rejected_before_any_transaction(cli, chain, tmp_path):
    (tmp_path / "typo.yaml").write_text("duration: 1d\nreward: 0.05\nwen: true\n")
    (tmp_path / "huge.yaml").write_text("# padding\n" * 500_000)
    head = await chain.head()
    for arguments, reason in [
        (("create", tmp_path / "typo.yaml"), "line 3"),
        (("create", tmp_path / "huge.yaml"), "is larger than"),
        (("create", tmp_path / "none.yaml"), "There is no file"),
        (("create", TOP_UP[0]), "--set wallet="),
        (("create", *TOP_UP, "--set", "low"), "name=value"),
        (("create", *TOP_UP, "--set", f"wallet={BOB}"), "twice"),
        (("create", *TOP_UP, "--unsigned"), "go together"),
        (("create", *TOP_UP, "--from", BOB), "go together"),
        (("create", *TOP_UP, "--output", tmp_path / "out"), "Add --from"),
        (("update", 1, "--set", "a=b"), "Name the file"),
        (("update", 1, "--extend", "90"), "not a duration"),
        (("update", 1, "--reward", "1,5"), "whole tokens"),
        (("show", 7), "no automation 7"),
        (("call", BOB), "needs a function"),
        (("withdraw", "--from", BOB, "--unsigned"), "nothing"),
    ]:
        assert reason in await cli.error("automation", *arguments)
    assert await chain.head() == head


async def test_the_schema_accepts_every_template(cli):
    schema = await cli.json("automation", "schema")
    files = sorted((ROOT / "examples").glob("*.yaml"))
    assert len(files) >= 6
    for file in files:
        jsonschema.validate(yaml.safe_load(file.read_text()), schema)
