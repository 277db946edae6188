"""The official package, through a channel, to a real worker."""

import asyncio
import json

import openai
import pytest

from piecework.client.channels.client import ChannelClient
from piecework.client.payment import resolve_payment
from piecework.gateway import app
from piecework.protocol.errors import InvalidInput
from piecework.protocol.money import format_amount
from piecework.worker import EMBEDDER_NAME
from tests.gateway.test_money import cable_to, hang_up
from tests.gateway.test_openai import HI, WEATHER
from tests.protocol.test_openai_streams import THINKS_AND_CALLS, chunk
from tests.support import eventually
from tests.support.commands import BIN, environment
from tests.worker.market import function_model
from tests.worker.servers import Answer, Events, completion

GAS_FEE = 30_000
OUTPUT_RATE = 2  # atomic units for each token


def events(*chunks, ends=True):
    lines = [b"data: %b\n\n" % json.dumps(each).encode() for each in chunks]
    return Events(*lines, *[b"data: [DONE]\n\n"] * ends, ends=ends)


class Counting:
    """A model that says how often it has run, once `go` is set, and notes when it is stopped."""

    def __init__(self):
        self.runs = self.stopped = 0
        self.go = asyncio.Event()
        self.go.set()

    async def handle(self, request):
        self.runs += 1
        try:
            yield f"Run {self.runs}"
            await self.go.wait()
            yield "."
        except (asyncio.CancelledError, GeneratorExit):
            self.stopped += 1
            raise


@pytest.fixture
def market(market):
    """Without its proxy, which passes no WebSocket."""
    market.deployment = market.node.deployment
    return market


@pytest.fixture
async def gateway(gateway):
    gateway.payment = None
    await gateway.restart()
    return gateway


@pytest.fixture
async def model(market):
    model = Counting()
    async with market.serving(function_model(model.handle)):
        await offered(market)
        yield model
        model.go.set()


@pytest.fixture
async def backend(backend, market):
    await offered(market)
    return backend


async def offered(market):
    async def is_reachable():
        response = await market.node.http.get("/evm/providers/1")
        return response.json().get("channels", {}).get("reachable")

    await eventually(is_reachable)


async def balance_in(market):
    return await market.chain.contracts.usdc.read("balanceOf", market.customer.wallet.address)


def text_of(answer):
    return answer.choices[0].message.content


def test_prepaid_implies_jobs_and_an_option_outranks_the_environment(monkeypatch):
    assert resolve_payment(None, prepaid=False) == "auto"
    monkeypatch.setenv("PIECEWORK_PAYMENT", "channel")
    assert resolve_payment(None, prepaid=False) == "channel"
    assert resolve_payment("job", prepaid=False) == resolve_payment(None, prepaid=True) == "job"
    with pytest.raises(InvalidInput, match="only for jobs"):
        resolve_payment("channel", prepaid=True)
    monkeypatch.setenv("PIECEWORK_PAYMENT", "cash")
    with pytest.raises(InvalidInput, match="PIECEWORK_PAYMENT is wrong"):
        resolve_payment(None, prepaid=False)


async def test_calls_use_a_channel_and_their_costs_add_up_to_what_the_wallet_paid(
    gateway, backend, market
):
    before = await balance_in(market)
    first, second = await gateway.ask(), await gateway.ask()
    billed = {"job_id": None, "provider": 1, "billed_tokens": 7, "miscount": None}
    assert second.piecework == billed | {"cost": second.piecework["cost"]}
    assert (text_of(first), first.id != second.id) == ("Hello.", True)
    assert second.piecework["cost"] < 100 < GAS_FEE < first.piecework["cost"] < GAS_FEE + 100

    backend.script = [Answer({"data": [{"embedding": [0.5, 2]}]}), events(*THINKS_AND_CALLS)]
    request = {"model": EMBEDDER_NAME, "input": "a", "encoding_format": "float"}
    vectors = await gateway.sdk.embeddings.create(**request)
    assert vectors.data[0].embedding == [0.5, 2]
    tools = [{"type": "function", "function": WEATHER}]
    stream = await gateway.ask(stream=True, tools=tools, stream_options={"include_usage": True})
    *chunks, last = [each async for each in stream]
    deltas = [each.choices[0].delta.to_dict() for each in chunks]
    assert deltas[1:3] == [{"reasoning_content": "Hm"}, {"reasoning_content": "m."}]
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("tool_calls", 10)

    backend.script = [events(*THINKS_AND_CALLS)]
    async with gateway.sdk.responses.stream(model="chat", input="Hi") as stream:
        response = await stream.get_final_response()
    kinds = [item.type for item in response.output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]
    assert (response.output_text, response.piecework["billed_tokens"]) == ("Let me look.", 7)

    costs = sum(each.piecework["cost"] for each in (first, second, vectors, last, response))
    assert costs <= gateway.spent < costs + 20_000
    await gateway.stop()
    await market.client.channels.close_channels()
    assert before - await balance_in(market) == costs
    assert await gateway.jobs() == []


async def test_a_failure_has_its_status_or_ends_the_stream_and_its_key_may_be_used_again(
    gateway, backend
):
    backend.script = [
        Answer({"error": "The context length is 8."}, 400),
        events(chunk(content="Hi"), {"error": {"code": 400, "message": "Bad grammar."}}),
        events(chunk("stop", content="Hi")),
        events(chunk(content={"not": "text"}), ends=False),
    ]
    with pytest.raises(openai.BadRequestError, match="The context length is 8") as too_long:
        await gateway.ask(stream=True, key="one")
    assert too_long.value.code == "context_length_exceeded"
    stream = await gateway.ask(stream=True, key="one")
    with pytest.raises(openai.APIError, match=r"cost nothing.*Bad grammar"):
        [_ async for _ in stream]

    *_, last = [each async for each in await gateway.ask(stream=True, key="one")]
    assert GAS_FEE < last.piecework["cost"] < GAS_FEE + 100
    with pytest.raises(openai.ConflictError, match="streams are not kept"):
        await gateway.ask(stream=True, key="one")

    with pytest.raises(openai.APIError, match="not one of a chat completion") as malformed:
        [_ async for _ in await gateway.ask(stream=True)]
    assert (malformed.value.code, len(backend.received)) == ("bad_result", 4)


async def test_a_caller_who_hangs_up_stops_the_model_and_pays_for_what_was_sent(
    gateway, model, market
):
    before = await balance_in(market)
    whole = (await gateway.ask()).piecework["cost"] - GAS_FEE
    model.go.clear()
    async with await gateway.ask(stream=True) as stream:
        await anext(stream)
        assert (await anext(stream)).choices[0].delta.content == "Run 2"
    await eventually(lambda: model.stopped == 1)

    asking = asyncio.create_task(gateway.ask())
    await eventually(lambda: model.runs == 3)
    await hang_up(asking)
    await eventually(lambda: model.stopped == 2)
    await gateway.stop()
    await market.client.channels.close_channels()
    paid = before - await balance_in(market)
    assert paid == GAS_FEE + 2 * whole - OUTPUT_RATE


async def test_retries_and_keys_get_their_first_answer_also_after_a_change_to_jobs(gateway, model):
    first = await gateway.ask()
    keyed, twin = await asyncio.gather(gateway.ask(key="17"), gateway.ask(key="17"))
    assert (keyed, text_of(keyed)) == (twin, "Run 2.")
    gateway.payment = "job"
    await gateway.restart()
    assert (await gateway.ask(retries=1), await gateway.ask(key="17")) == (first, keyed)
    with pytest.raises(openai.BadRequestError, match="used for another request"):
        await gateway.ask("Something else", key="17")

    as_job = await gateway.ask(key="18")
    gateway.payment = "channel"
    await gateway.restart()
    assert (await gateway.ask(key="18"), as_job.piecework["provider"]) == (as_job, 1)
    assert (model.runs, len(await gateway.jobs())) == (3, 1)


async def test_identical_calls_whose_connections_drop_each_get_their_own_answer(gateway, model):
    earlier = await gateway.ask()
    model.go.clear()
    async with cable_to(gateway.port) as (port, cut):
        gateway.sdk = gateway.sdk.with_options(base_url=f"http://127.0.0.1:{port}/v1")
        asking = asyncio.gather(gateway.ask(), gateway.ask())
        await eventually(lambda: model.runs == 3)
        cut()
        await eventually(lambda: model.stopped == 2)
        model.go.set()
        answers = [earlier, *await asking]
    assert sorted(map(text_of, answers)) == ["Run 1.", "Run 4.", "Run 5."]


async def test_a_kill_loses_neither_an_answer_nor_what_was_signed(gateway, model, market, node):
    before = await balance_in(market)
    await gateway.stop()
    command = ("gateway", "--port", str(gateway.port), "--dir", gateway.folder.parent)
    process = await asyncio.create_subprocess_exec(
        *(BIN / "piecework", *command),
        stderr=asyncio.subprocess.PIPE,
        env=environment(PIECEWORK_DEPLOYMENT=node.deployment_file),
    )
    try:
        await process.stderr.readuntil(b"Ready.\n")
        first, keyed = await gateway.ask(), await gateway.ask(key="17")
        model.go.clear()
        asking = asyncio.create_task(gateway.ask("Yo", retries=0))
        await eventually(lambda: model.runs == 3)
    finally:
        process.kill()
        await process.communicate()
    with pytest.raises(openai.APIConnectionError):
        await asking
    model.go.set()
    await gateway.start()
    assert gateway.spent > first.piecework["cost"] + keyed.piecework["cost"]
    assert (await gateway.ask(retries=1), await gateway.ask(key="17")) == (first, keyed)
    retried = await gateway.ask("Yo", retries=1)
    await gateway.stop()
    await market.client.channels.close_channels()
    costs = sum(each.piecework["cost"] for each in (first, keyed, retried))
    assert before - await balance_in(market) == costs


async def test_the_limit_counts_what_is_signed_and_outlives_a_restart(gateway, model):
    secret = "words that only the provider may read"
    await gateway.restart(max_total_cost=format_amount(GAS_FEE, 6))
    with pytest.raises(openai.RateLimitError, match="in 24 hours"):
        await gateway.ask(secret)
    assert gateway.spent == 0

    await gateway.restart(max_total_cost="0.1")
    await gateway.ask(secret, max_tokens=10_000)
    signed = gateway.spent
    assert signed > GAS_FEE + 10_000 * OUTPUT_RATE
    assert text_of(await gateway.ask(secret, max_tokens=5_000)) == "Run 2."
    await gateway.restart(max_total_cost=format_amount(signed, 6))
    with pytest.raises(openai.RateLimitError, match="in 24 hours"):
        await gateway.ask(secret, max_tokens=11_000)
    assert (gateway.spent, model.runs) == (signed, 2)

    await gateway.stop()
    kept = b"".join(path.read_bytes() for path in gateway.folder.rglob("*") if path.is_file())
    assert secret.encode() not in kept
    assert b"Run 1" not in kept


async def test_a_stop_ends_an_open_stream_with_an_error(gateway, model, monkeypatch):
    monkeypatch.setattr(app, "DRAIN_SECS", 0)
    model.go.clear()
    stream = await gateway.sdk.chat.completions.create(model="chat", messages=HI, stream=True)
    await gateway.stop()
    with pytest.raises(openai.APIError, match="gateway is stopping"):
        [_ async for _ in stream]
    await eventually(lambda: model.stopped == 1)


async def test_without_an_offer_auto_orders_a_job_and_channel_says_so(gateway, provider):
    async with provider.serving(lambda task: (completion(), 7)):
        answer = await gateway.ask()
    assert [job.job_id for job in await gateway.jobs()] == [answer.piecework["job_id"]]
    gateway.payment = "channel"
    await gateway.restart()
    with pytest.raises(openai.InternalServerError, match="channel") as refused:
        await gateway.ask(retries=0)
    assert refused.value.code == "no_provider"


async def test_a_repeat_that_follows_a_top_up_carries_its_gas_fee(gateway, backend, monkeypatch):
    monkeypatch.setenv("PIECEWORK_CHANNEL_DEPOSIT", "0.001")
    await gateway.restart()
    keyed = {"max_tokens": 10, "key": "a"}
    first = await gateway.ask(**keyed)
    backend.script = [Answer({"error": "The context length is 8."}, 400)]
    with pytest.raises(openai.BadRequestError):
        await gateway.ask(max_tokens=1_000)
    assert (await gateway.ask(**keyed)).piecework["cost"] == first.piecework["cost"] + GAS_FEE


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_frameworks_own_retry_gets_the_answer_that_was_paid_for_and_never_sent(
    gateway, model, monkeypatch, restarts
):
    call, is_paid, has_left = ChannelClient.call, asyncio.Event(), asyncio.Event()

    async def call_and_hold(*arguments, **options):
        await call(*arguments, **options)
        is_paid.set()
        try:
            await asyncio.Future()
        finally:
            has_left.set()

    with monkeypatch.context() as patched:
        patched.setattr(ChannelClient, "call", call_and_hold)
        asking = asyncio.create_task(gateway.ask(retries=0))
        await is_paid.wait()
        await hang_up(asking)
        await has_left.wait()
    if restarts:
        await gateway.restart()
    assert [text_of(await gateway.ask(retries=0)) for _ in range(2)] == ["Run 1.", "Run 2."]
