"""A server that cannot work costs clients nothing, and its model comes back by itself."""

import asyncio
import contextlib
import gc

import pytest

from piecework import JobFailed
from piecework.protocol.jobs import State
from piecework.worker import EMBEDDER_NAME, Refusal, Request, server_model
from piecework.worker.backends import health
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.worker.market import RATES, function_model
from tests.worker.servers import Answer

REQUEST = Request("0x", "0x", "Hi", 1, 50)


@pytest.fixture(autouse=True)
def _brisk_checks(monkeypatch):
    monkeypatch.setattr(health, "FIRST_CHECK_SECS", 0.02)
    monkeypatch.setattr(health, "LAST_CHECK_SECS", 0.02)


@contextlib.asynccontextmanager
async def opened(url, **options):
    backend = server_model(url, "chat", **options).backend
    await backend.open()
    try:
        yield backend
    finally:
        await backend.close()


async def test_a_server_that_went_down_while_idle_gets_no_claim_and_other_models_go_on(
    market, model_server, caplog
):
    chat = server_model(model_server.url, "chat", **RATES)
    async with market.serving(chat, function_model(name=EMBEDDER_NAME, rate_out="0")):
        listing, model_server.listing = model_server.listing, HANG_UP
        job_id = await market.post()
        await eventually(lambda: "Claims for chat are paused" in caplog.text)
        other = await market.client.run(EMBEDDER_NAME, ["Hi"])
        assert await market.state_of(job_id) == State.OPEN
        assert [op["job_id"] for op in market.proxy.sent("claim")] == [other.job_id]

        model_server.listing = listing
        await market.settled(job_id)


async def test_after_one_failed_job_only_the_workers_own_requests_test_the_server(
    market, model_server
):
    model_server.script = [Answer({}, 500)] * 100_000
    async with market.serving(server_model(model_server.url, "chat", retries=0, **RATES)):
        with pytest.raises(JobFailed, match="backend_unavailable"):
            await market.client.chat("Hi", "chat")
        job_id, tried = await market.post(), len(model_server.received)
        await eventually(lambda: len(model_server.received) > tried + 3)
        assert await market.state_of(job_id) == State.OPEN
        assert {each.json["max_tokens"] for each in model_server.received[1:]} == {1}

        model_server.script = []
        await market.settled(job_id)


@pytest.mark.parametrize(
    ("listing", "completions", "paused"),
    [(200, 200, False), (404, 200, False), (401, 200, False), (401, 401, True), (503, 200, True)],
)
async def test_at_start_a_server_needs_no_list_of_models_but_must_be_up_and_take_the_key(
    model_server, listing, completions, paused
):
    model_server.listing = Answer({}, listing)
    model_server.script = [] if completions == 200 else [Answer({}, completions)] * 9
    async with opened(model_server.url) as backend:
        assert backend.paused == paused


@pytest.mark.parametrize(
    ("rows", "warned"),
    [
        ([{"id": "other"}], True),
        ([{"id": "other"}, {"id": "chat"}], False),
        ([], False),
        (7, False),
    ],
)
async def test_a_model_that_the_server_does_not_list_is_served_with_a_warning(
    model_server, caplog, rows, warned
):
    model_server.listing = Answer({"data": rows})
    async with opened(model_server.url) as backend:
        assert not backend.paused
    assert ("--backend-model" in caplog.text) == warned


async def test_a_clients_bad_input_pauses_nothing(model_server):
    model_server.script = [Answer({}, 400)]
    async with opened(model_server.url) as backend:
        with pytest.raises(Refusal, match="invalid_input"):
            await backend.run(REQUEST)
        assert not backend.paused


async def test_while_a_server_has_asked_for_a_wait_it_is_not_even_tested(model_server):
    model_server.script = [Answer({}, 429, {"Retry-After": 3000})]
    async with opened(model_server.url) as backend:
        with pytest.raises(Refusal, match="backend_unavailable"):
            await backend.run(REQUEST)
        async with opened(model_server.url) as other:
            await other.run(REQUEST)
        assert backend.paused
    assert [each.json["max_tokens"] for each in model_server.received] == [50, 50]


async def test_a_job_that_runs_out_of_time_pauses_claims_until_the_server_responds(model_server):
    model_server.gate.clear()
    async with opened(model_server.url) as backend:
        running = asyncio.create_task(backend.run(REQUEST))
        await eventually(lambda: model_server.received)
        running.cancel()
        await eventually(lambda: backend.paused and len(model_server.received) == 2)
        model_server.gate.set()
        await eventually(lambda: not backend.paused)


# A socket that is cancelled while it connects is closed by the collector, which says so.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_job_that_is_cancelled_at_any_step_leaves_no_connection_behind(model_server):
    def no_more_than_the_idle_ones():
        gc.collect()
        return model_server.open_connections <= 2

    async with opened(model_server.url) as backend:
        for steps in range(40):
            running = asyncio.create_task(backend.run(REQUEST))
            for _ in range(steps):
                await asyncio.sleep(0)
            running.cancel()
            await asyncio.wait([running])
        await eventually(lambda: not backend.paused)
        await eventually(no_more_than_the_idle_ones)
    await eventually(lambda: model_server.open_connections == 0)
