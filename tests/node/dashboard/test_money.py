"""What the pages say of money, against the chain and the command line."""

import html
import io
import re
import shlex
import sys
from decimal import Decimal

import pytest

from piecework.node.dashboard import channel_search
from piecework.node.market import leases
from piecework.protocol.model_cards import ModelCard, encode_cards
from piecework.protocol.payloads import compact_json
from piecework.protocol.wire.ops import SetIdentityOp
from tests.cli.invoke import Cli
from tests.node.channels.conftest import ScriptedChannel
from tests.node.dashboard.pages import exported, one_of_each_outcome, visit
from tests.support.contracts import counting
from tests.support.node import CHAT, EMBEDDER, HOUR, ok


def commands_in(page):
    found = re.findall(r'<span class="command"><code>(.*?)</code>', page.html)
    return [shlex.split(html.unescape(command))[1:] for command in found]


def shortened(value):
    return f"{value[:8]}…{value[-4:]}"


async def test_the_cost_column_sums_to_the_wallets_change_and_each_next_step_works(
    node, chain, customer, provider, tmp_path, monkeypatch, capsys
):
    cli = Cli(node.deployment, tmp_path, monkeypatch, capsys)
    cli.use_key(customer.wallet)
    before = await chain.contracts.usdc.read("balanceOf", customer.address)
    ids = await one_of_each_outcome(node, customer, provider)

    async def follow(outcome):
        await provider.poll(CHAT)
        page = await visit(node, f"/jobs/{ids[outcome]}")
        return page, commands_in(page)

    assert (await cli(*(await follow("open"))[1][0])).status == 0
    page, (wait,) = await follow("claimed")
    assert (wait[:2], page["outcome"]) == (["compute", "result"], "Claimed")
    assert page["money"].startswith("Cost, at most 0.032121 tokens")
    await chain.advance(24 * HOUR)
    page, (reclaim,) = await follow("claimed")
    assert (page["outcome"], "Take back 0.002121 tokens" in page["next"]) == ("Overdue", True)
    assert (await cli(*reclaim)).status == 0

    rows = {row["id"]: row for row in await exported(node, "/jobs.csv")}
    spent = before - await chain.contracts.usdc.read("balanceOf", customer.address)
    assert sum(Decimal(row["cost"]) for row in rows.values()) * 10**6 == spent
    assert (await cli.json("usage"))["total"] == spent
    columns = ("cost", "charge", "fee", "gas_fee", "refund")
    for outcome, amounts in {
        "settled": ("0.030505", "0.0005", "0.000005", "0.03", "0.001616"),
        "failed": ("0.03", "", "0", "0.03", "0.002121"),
        "reclaimed": ("0.03", "", "0", "0.03", "0.002121"),
        "cancelled": ("0", "", "0", "0", "0"),
        "expired": ("0", "", "0", "0", "0"),
    }.items():
        assert tuple(rows[ids[outcome]][name] for name in columns) == amounts
        assert Decimal((await follow(outcome))[0]["cost"]) == Decimal(amounts[0])

    _, (show, again) = await follow("failed")
    assert "kept_off_chain" in (await cli(*show)).out
    for outcome in ("reclaimed", "cancelled", "expired"):
        assert (await follow(outcome))[1] == [again]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
    assert (await cli.json(*again, "--no-wait"))["model"] == "chat"
    await node.curate("provider_registry", "setListed", 1, False)
    (look,) = commands_in(await visit(node, f"/jobs/{ids['expired']}"))
    assert (look, (await cli(*look)).status) == (["compute", "models"], 0)


async def test_the_cheapest_is_a_live_provider_for_this_request_with_its_fees(
    node, chain, provider, monkeypatch
):
    monkeypatch.setattr(leases, "LIVE_SECS", 3_600)
    for model in (CHAT, EMBEDDER):
        await provider.poll(model)
    other = await node.new_provider(rate_in=2_000_000, rate_out=100_000)
    card = ModelCard(kind="chat", context_length=8_192, tools=True)
    evidence, key = compact_json({"cards": encode_cards({"chat": card})}), other.box_key.public_key
    at = await chain.now() + 60
    signature = other.wallet.sign(other.domains.set_identity(bytes(key), evidence, at))
    identity = {"box_key": bytes(key), "evidence": evidence, "issued_at": at}
    ok(await other.send(SetIdentityOp(**identity, signature=signature)))

    async def chat(query=""):
        return (await visit(node, f"/models?{query}"))["model-1"]

    assert "Provider 1 cheapest Live 1 h 0.03202 " in await chat()
    long_answer = "units_in=100&units_out=4000"
    assert "Provider 2 cheapest Live 1 h 0.030606 " in await chat(long_answer)
    assert "Chat, context 8,192, tools" in await chat()
    assert "four characters" in (await visit(node, "/models"))["units"]
    assert "at most" in (await visit(node, f"/models?units_in={2**32}", 400))["problem"]

    node.inner.leases.slots(CHAT, 2).live_until = 0
    assert "Provider 1 cheapest" in await chat(long_answer)
    assert "Provider 2 Offline" in await chat(long_answer)

    await node.curate("provider_registry", "setAllowedModels", 1, [], False)
    assert "cheapest" not in await chat()
    for path, part in (("/providers", "provider-1"), ("/providers/1", "prices")):
        text = (await visit(node, path))[part]
        assert ("Barred from this model" in text, "no prices" in text) == (True, False)
    assert "no such provider" in (await visit(node, "/providers/9", 404))["problem"]


@pytest.mark.both_databases
async def test_a_search_takes_what_a_page_prints_and_counts_what_it_finds(
    node, customer, provider, owner, counter
):
    job_id = await customer.post(model_id=EMBEDDER)
    await customer.post(designated=0)
    for name in ("Pay the rent", "Top up 1 vault", "Rent: pay 1"):
        await owner.create(counting(counter, name=name))

    for query in (
        f"q=l6+{shortened(customer.address)}+minilm",
        f"q={shortened(job_id)}",
        f"q={shortened(job_id).replace('…', '...')}",
        "provider=1",
    ):
        page = await visit(node, f"/jobs?{query}")
        assert (page.ids("job-"), page["totals"][:14]) == ([job_id], "1 job matches."), query
    assert (await visit(node, f"/jobs?q={customer.address[:8]}…zzzz")).ids("job-") == []

    for words, numbers in {
        "rent+PAY": ["3", "1"],
        "1": ["1", "3", "2"],
        f"vault+{shortened(owner.address)}": ["2"],
        f"vault+{shortened(provider.address)}": [],
    }.items():
        assert (await visit(node, f"/automations?q={words}")).ids("automation-") == numbers
    assert [row["id"] for row in await exported(node, "/automations.csv?q=1")] == ["1", "3", "2"]
    assert (await visit(node, f"/wallets/{owner.address}")).ids("automation-") == ["3", "2", "1"]
    assert "not an address" in (await visit(node, "/wallets/0x12", 404))["problem"]


@pytest.mark.both_databases
async def test_channels_are_listed_open_first_and_each_tells_its_history(
    node, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("piecework.node.dashboard.pages.channels.PAGE_ROWS", 2)
    monkeypatch.setattr(channel_search, "MOST_SUMMED", 2)
    emptied, *others = [await ScriptedChannel(node).open() for _ in range(3)]
    ok(await emptied.provider.send(emptied.refund_op(999_300, total=700)))

    first = await visit(node, "/channels")
    assert first.ids("channel-") == sorted(each.id for each in others)
    assert (await visit(node, first.next)).ids("channel-") == [emptied.id]
    assert "Only 2 channels are added up" in first["totals"]
    found = await visit(node, f"/channels?q={shortened(emptied.id)}&provider=1")
    assert found["totals"].endswith("0.0007 tokens claimed, and at most 0.00 left.")

    page = await visit(node, f"/channels/{emptied.id}")
    assert re.search("Refunded 0.9993 0.00 .* Claimed 0.0007 0.9993 ", page["history"])
    assert "Deposited 1.00 1.00 " in (await visit(node, page.next))["history"]
    assert ("Closed" in page["heading"], commands_in(page)) == (True, [])
    assert "no such channel" in (await visit(node, "/channels/0x%00", 404))["problem"]
    assert "next page" in (await visit(node, "/channels?before=x", 400))["problem"]

    cli = Cli(node.deployment, tmp_path, monkeypatch, capsys)
    cli.use_key(emptied.client.wallet)
    page = await visit(node, f"/channels/{others[0].id}")
    assert "only the client and the provider hold" in page["next"]
    assert (await cli(*commands_in(page)[0])).status == 0
    assert (
        "closing without its provider" in (await visit(node, f"/channels/{others[0].id}"))["next"]
    )
