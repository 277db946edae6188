"""`piecework worker` and the example, as real processes that are stopped and killed."""

import asyncio
import contextlib
import os
import re
import signal
import sqlite3
import sys
from pathlib import Path

import pytest

from piecework import JobFailed
from piecework.cli import main
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.worker.conftest import market, model_files, model_server  # noqa: F401 (fixtures)

# ruff: noqa: F811 (the imported fixtures are used as arguments)

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "shouting_worker.py"
COMMAND = Path(sys.executable).with_name("piecework")
SECRET = "the client's own words"


@contextlib.asynccontextmanager
async def serving(*command, **environment):
    process = await asyncio.create_subprocess_exec(
        *command, stderr=asyncio.subprocess.PIPE, env=os.environ | environment
    )
    try:
        await process.stderr.readuntil(b"Serving ")
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def saved_records(folder):
    with contextlib.closing(sqlite3.connect(folder / "worker" / "jobs.db")) as db:
        return [record for (record,) in db.execute("SELECT record FROM jobs")]


@pytest.fixture
def folder(market, tmp_path):
    market.deployment.save(tmp_path / "deployment.json")
    return tmp_path


@pytest.fixture
def command(folder, model_server):
    return [COMMAND, "worker", "--dir", folder, "--backend", model_server.url, "--model", "chat"]


async def test_with_no_configuration_it_serves_the_embedder_until_sigterm(
    market, folder, model_files
):
    async with serving(COMMAND, "worker", "--dir", folder) as worker:
        embedded = await market.client.embed(SECRET)
        worker.send_signal(signal.SIGTERM)
        log = (await worker.stderr.read()).decode()
        assert await worker.wait() == 0
    assert len(embedded.vectors[0]) == 384
    assert f"Settled job {embedded.job_id}" in log
    assert SECRET not in log
    assert (folder / "worker" / "state.json").exists()


async def test_a_server_is_offered_on_the_terms_that_are_given(market, command, model_server):
    terms = ["--rate-in", "3", "--rate-out", "4", "--slots", "2", "--backend-model", "small"]
    async with serving(*command, *terms, PIECEWORK_BACKEND_KEY="sk-1"):
        job = (await market.client.chat("Hi", "chat")).job

        second = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
        assert (await second.communicate())[1].startswith(b"error: Another worker is using")
    assert (job.rate_in, job.rate_out, job.completion_tok) == (3_000_000, 4_000_000, 7)
    [received] = model_server.received
    assert (received.json["model"], received.headers["authorization"]) == ("small", "Bearer sk-1")


async def test_killed_while_computing_it_runs_the_job_again(market, command, model_server):
    model_server.gate.clear()
    async with serving(*command):
        job = await market.client.submit("chat", "Hi")
        await eventually(lambda: model_server.received)
    model_server.gate.set()
    async with serving(*command):
        assert (await market.client.result(job.job_id, timeout=30)).text == "Hello."
    assert len(model_server.received) == 2


async def test_killed_before_settling_it_settles_the_saved_result(
    market, folder, command, model_server
):
    async def lose_settles(received):
        return HANG_UP if received.carries("settle") else None

    market.proxy.fault = lose_settles
    async with serving(*command):
        job = await market.client.submit("chat", SECRET)
        await eventually(lambda: market.proxy.sent("settle"))
    [saved] = saved_records(folder)
    assert "Hello." not in saved

    market.proxy.fault = None
    await market.chain.advance(1200)
    async with serving(*command):
        result = await market.client.result(job.job_id, timeout=30)
        await eventually(lambda: not saved_records(folder))
    assert (result.text, result.job.completion_tok) == ("Hello.", 7)
    assert len(model_server.received) == 1


async def test_the_example_serves_and_rejects(market, folder):
    async with serving(sys.executable, EXAMPLE, PIECEWORK_DEPLOYMENT=str(folder)):
        result = await market.client.run("chat", "two words")
        with pytest.raises(JobFailed) as failed:
            await market.client.run("chat", {"input": 7})
    assert (result.text, result.job.completion_tok) == ("TWO WORDS", 2)
    assert (failed.value.code, failed.value.reason) == (
        "invalid_input",
        "Send a string as `input`.",
    )


def test_the_manual_shows_the_example_as_it_is():
    guide = (ROOT / "docs/guides/provider.md").read_text()
    [shown] = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert EXAMPLE.read_text().endswith(shown)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("", "No deployment was found"),
        ("--model chat", "Name the server with --backend"),
        ("--rate-out 1", "--rate-out describes a server"),
        ("--backend http://127.0.0.1:1", "needs --model"),
        ("--backend localhost:1 --model chat", "URL must look like"),
        ("--backend http://127.0.0.1:1 --model chat --model-dir .", "built-in embedder"),
        ("--rate-in 0", "rate above 0"),
        ("--rate-in 1,5", 'like "0.02"'),
        ("--slots 0", "slots"),
    ],
)
def test_options_that_cannot_work_get_one_line(arguments, reason, capsys):
    assert main(["worker", *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert reason in line
