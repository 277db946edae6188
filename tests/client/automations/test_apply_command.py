"""`piecework automation apply`, `pause` and `resume`, as they are typed."""

import json

import pytest

from tests.client.automations.world import ALICE, BOB

JOB = f"""\
name: tip
duration: 30d
reward: 0.05
runs: 3
start: 2h
cron: "0 9 * * *"
timezone: Europe/Berlin
fund: [{{native: 0.5}}]
calls: [{{to: {ALICE}, value: 1}}]
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "tip.yaml").write_text(JOB)
    return tmp_path / "jobs"


async def test_the_plan_shows_its_cost_and_a_file_saved_another_way_is_unchanged(
    cli, chain, folder
):
    head = await chain.head()
    plan = (await cli("automation", "apply", "jobs", "--dry-run")).out
    assert await chain.head() == head
    assert 'create "tip" (jobs/tip.yaml)' in plan
    assert f"+ calls[0]: {ALICE} (value 1)" in plan
    assert "0.15 of rewards to escrow" in plan
    assert "0.5 of the native currency, plus gas" in plan

    row = {"file": "jobs/tip.yaml", "id": 1}
    assert await cli.json("automation", "apply", "jobs") == [row | {"action": "create"}]
    await chain.advance(3 * 3_600)
    head, lines = await chain.head(), ["\ufeff# A tip.", "", *reversed(JOB.splitlines())]
    (folder / "tip.yaml").write_bytes("\r\n".join(lines).encode())
    twice = await cli.json("automation", "apply", "jobs", "jobs/tip.yaml", "--prune")
    assert (twice, await chain.head()) == ([row | {"action": "unchanged"}], head)

    (folder / "tip.yaml").write_text(JOB.replace("runs: 3", "runs: 4"))
    assert "  - runs: 3\n  + runs: 4\n" in (await cli("automation", "apply", "jobs")).out
    assert (await cli.json("automation", "pause", 1))["health"] == "paused"
    safe = ("--from", chain.wallet("client").address, "--unsigned")
    assert len((await cli.json("automation", "resume", 1, *safe))["transactions"]) == 1
    assert (await cli.json("automation", "resume", 1))["paused"] is False


async def test_a_safe_gets_one_batch_and_other_files_in_the_folder_are_not_jobs(cli, folder):
    (folder / "team").mkdir()
    (folder / "team" / "B.YML").write_text(JOB.replace("tip", "b") + "errors: [abi.json]")
    abi = [{"type": "error", "name": "TooEarly", "inputs": []}]
    (folder / "team" / "abi.json").write_text(json.dumps(abi))
    for name in ("README.md", "job.schema.json", ".lint.yaml", "batch.json"):
        (folder / name).write_text("{}")
    (folder / "loop").symlink_to(folder)

    safe = ("--from", BOB, "--unsigned", "--output", "jobs/batch.json")
    assert await cli.json("automation", "apply", "jobs", "--prune", *safe) == [
        {"file": file, "id": None, "action": "create"}
        for file in ("jobs/team/B.YML", "jobs/tip.yaml")
    ]
    assert len(json.loads((folder / "batch.json").read_text())["transactions"]) == 5


async def test_show_gives_the_whole_definition_even_while_paused(cli, world, folder):
    usdc, balance = world.usdc.address, "balanceOf(address)(uint256)"
    inner = {"function": "transfer(address,uint256)", "args": [BOB, "=held // 2"]}
    job = world.payment(
        name="tip",
        vars={"held": {"read": usdc, "function": balance, "args": ["=account"]}},
        stop_when="held == 0",
        calls=[inner | {"to": usdc}, {"to": usdc, "function": "relay(bytes)", "args": [inner]}],
    )
    (folder / "tip.yaml").write_text(json.dumps(job))
    await cli.json("automation", "apply", "jobs")
    await cli.json("automation", "pause", 1)

    shown = (await cli.json("automation", "show", 1))["definition"]
    direct, nested = shown["executions"][0]["calls"]
    assert (shown["stop_when"], shown["keepers"]) == ("held == 0", [])
    assert (shown["reads"][0]["name"], shown["reads"][0]["words"]) == ("held", ["=account"])
    assert (direct["to"], direct["words"]) == (usdc, [BOB, "=held // 2"])
    assert direct["data"] == "0xa9059cbb" + BOB[2:].zfill(64) + "0" * 64
    assert "=held // 2" in nested["words"]


async def test_set_fills_the_files_that_have_the_parameter_and_the_plan_names_functions(
    cli, world, folder
):
    call = {"to": world.usdc.address, "function": "mint(address,uint256)", "args": ["$who", 7]}
    job = {"name": "mint", "params": ["who"], "duration": "1d", "reward": "0.05", "calls": [call]}
    (folder / "mint.json").write_text(json.dumps(job))
    command = ("automation", "apply", "jobs", "--set", f"who={BOB}", "--from", BOB, "--unsigned")
    outcome = await cli(*command)
    assert f"+ calls[0]: mint({BOB}, 7) on {world.usdc.address}" in outcome.err
    assert 'No job file has the parameter "whom"' in await cli.error(*command, "--set", "whom=1")


async def test_slips_are_all_named_and_send_nothing(cli, chain, folder):
    head = await chain.head()
    (folder / "empty").mkdir()
    (folder / "copy.yaml").write_text(JOB)
    for path, reason in [
        ("jobs/empty", "has no job files"),
        ("job", 'no file or folder "job"'),
        ("", 'no file or folder ""'),
        ("jobs/tip.yaml", "jobs/copy.yaml is left out"),
    ]:
        assert reason in await cli.error("automation", "apply", path, "--prune")

    (folder / "nameless.yaml").write_text(JOB.replace("name: tip", ""))
    (folder / "typo.yaml").write_text(JOB + "wen: true")
    error = await cli.error("automation", "apply", "jobs")
    assert 'jobs/copy.yaml and jobs/tip.yaml have the same name, "tip"' in error
    assert "jobs/nameless.yaml has no `name`" in error
    assert "jobs/typo.yaml, line 10" in error
    assert await chain.head() == head
