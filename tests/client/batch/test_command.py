"""`piecework batch`, as a process that gets signals."""

import asyncio
import contextlib
import json
import signal
import sys

import pytest

from piecework import State
from tests.cli.invoke import Cli
from tests.client.batch.files import lines
from tests.support.commands import BIN, environment
from tests.support.proxy import answer, rpc_error
from tests.support.waiting import eventually

AS_JOBS = ("--payment", "job")
PROGRAM = """
import signal, sys
from piecework import Client
signal.signal(signal.SIGINT, signal.default_int_handler)
Client().run_batch(*sys.argv[1:])
"""


@pytest.fixture
def cli(desk, monkeypatch, capsys):
    return Cli(desk.node.deployment, desk.folder, monkeypatch, capsys)


@contextlib.asynccontextmanager
async def process(desk, *command):
    started = await asyncio.create_subprocess_exec(
        *command,
        env=environment(PIECEWORK_DEPLOYMENT=desk.node.deployment_file),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield started
    finally:
        if started.returncode is None:
            started.kill()
            await started.communicate()


def run(desk, *options):
    command = (BIN / "piecework", "batch", "run", desk.file, "--output", desk.output)
    return process(desk, *command, *options)


async def test_a_run_that_is_killed_then_terminated_pays_once_for_each_line(desk, cli):
    desk.write("oops", *lines(5))
    desk.release.clear()
    async with desk.serving(slots=2):
        plan = await cli.json("batch", "cost", desk.file, *AS_JOBS)
        assert (plan["to_order"], plan["errors"][0]["line"]) == (5, 1)

        async with run(desk, *AS_JOBS) as killed:
            await desk.until(claimed=2, open=3)
            killed.kill()
            await killed.communicate()
        cancelled = await cli.json("batch", "cancel", "--output", desk.output)
        assert cancelled == {
            "cancelled": 3,
            "claimed": 2,
            "not_on_chain": 0,
            "unreached": 0,
            "calls": 0,
        }

        async with run(desk, *AS_JOBS, "--json") as terminated:
            await desk.until(claimed=2, open=3)
            terminated.terminate()
            out, _ = await terminated.communicate()
        report = json.loads(out)
        assert (terminated.returncode, report["stopped"], report["unfinished"]) == (
            130,
            cancelled,
            5,
        )

        desk.release.set()
        async with run(desk, *AS_JOBS) as last:
            out, err = (stream.decode() for stream in await last.communicate())
    assert last.returncode == 3
    assert "has 6 lines: 5 completed, 1 failed." in out
    shown, bad, *_, done, _ = err.splitlines()
    assert shown.startswith("6 lines: 3 to order, 2 under way, 1 skipped. Highest cost: 0.")
    assert (bad[:22], done) == ("line 1: It is not JSON", "5 of 5 done")
    assert len(await desk.jobs(State.SETTLED)) == len(desk.prompts) == 5


async def test_ctrl_c_in_a_program_cancels_the_open_jobs(desk):
    desk.write(*lines(3))
    desk.release.clear()
    async with desk.serving(slots=1):
        async with process(desk, sys.executable, "-c", PROGRAM, desk.file, desk.output) as program:
            await desk.until(claimed=1, open=2)
            program.send_signal(signal.SIGINT)
            _, err = await program.communicate()
        assert b"KeyboardInterrupt" in err
        assert len(await desk.jobs(State.CANCELLED)) == 2


async def test_there_is_nothing_to_cancel_under_another_name(desk, cli):
    assert "Name the output" in await cli.error("batch", "cancel", "--output", desk.output)


async def test_a_run_says_once_what_it_is_waiting_for(
    desk, node, proxy, provider, monkeypatch, capsys
):
    cli = Cli(
        node.deployment.model_copy(update={"rpc_url": proxy.url}), desk.folder, monkeypatch, capsys
    )
    desk.write(*lines(2))
    running = asyncio.create_task(cli("batch", "run", desk.file, "--output", desk.output, *AS_JOBS))
    await desk.until(open=2)
    proxy.on("eth_call", answer(rpc_error("down for repairs")))
    proxy.requests.clear()
    for job in await desk.jobs():
        await provider.answer(job.job_id, {"choices": [{"message": {"content": "done"}}]})
    await eventually(lambda: proxy.count("eth_call") > 6, timeout=60)
    proxy.heal()
    outcome = await running
    assert (outcome.status, desk.answers()) == (0, ["done"] * 2)
    said = (
        "Waiting, and trying again. The chain's RPC endpoint rejected a request: down for repairs"
    )
    assert outcome.err.count(said) == 1
