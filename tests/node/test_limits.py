"""A node at its limits, as strangers, paying clients and providers find it."""

import asyncio
import json
import secrets
import time
from contextlib import ExitStack
from decimal import Decimal

import pytest

from piecework import AsyncClient
from piecework.chain.tx.costs import WEI_PER_ETH
from piecework.devnet.stack import node_settings
from piecework.keys.wallet import Wallet
from piecework.node.admission import sponsored_gas
from piecework.node.auth import credentials
from piecework.node.batches import routes as batch_routes
from piecework.node.errors import ApiError, problem_in
from piecework.node.http import body_timeout
from piecework.node.limits import ANONYMOUS, LOOKUPS_AT_ONCE, Caller, TieredLimit, TieredRate
from piecework.node.relay import job_costs
from piecework.node.relay.gas_estimates import GAS, MAX_DEPOSIT_GAS, SPONSORED_GAS
from piecework.node.relay.reserve import PRICE_MARGIN
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.node.sponsorship.sponsored_gas_queries import GasCharge
from piecework.nodeapi import NodeError
from piecework.nodeapi.client import RELAY_CONCURRENCY
from piecework.protocol.jobs import MAX_EXPIRY
from piecework.runtime.limits import TokenBucket
from tests.node.batches.test_batches import Batch, create, jsonl
from tests.support.node import Customer, ok, refusal_of
from tests.support.waiting import eventually

REGULAR, PROVIDER = Caller("0xa", has_paid=True), Caller("0xb", is_provider=True)
DELEGATION = "0xef0100" + "11" * 20


def tighten(node, **settings):
    vars(node.settings).update(settings)


async def spent(node):
    return await node.database.read(sponsored_gas_queries.spent, int(time.time()))


async def burn(node, gas, *, is_waste=False):
    burnt = GasCharge("0x0", gas, is_waste=is_waste)
    await node.database.write(sponsored_gas_queries.charge, [burnt], int(time.time()))


async def pay_for_a_job(customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    await provider.settle(job_id)


def use_up(node, name):
    """Leaves strangers nothing for the length of any test, and paying wallets their part."""
    ration = TieredRate(1e-9, 1_000, name, {"rpc_calls": "rpc_rate", "logins": "login_rate"}[name])
    ration.take(1_000)
    setattr(node.limits, name, ration)


def crowd(stack, *rooms):
    for room in rooms:
        stack.enter_context(room.hold(room.size - room.size // 4 - room.used))


def codes(answers):
    return [(a["status"], a["body"].get("error", {}).get("code")) for a in answers]


def test_a_rooms_last_quarter_is_for_paying_wallets_and_no_limit_for_providers():
    room = TieredLimit(16, "chairs", "full", share=3)
    with ExitStack() as held:
        for amount, caller, limit in (
            (12, ANONYMOUS, "node is at its limit of 12 chairs"),
            (3, REGULAR, "wallet is at its limit of 3 chairs"),
            (1, Caller("0xc", has_paid=True), "node is at its limit of 16 chairs"),
        ):
            held.enter_context(room.hold(amount, caller))
            with pytest.raises(ApiError) as refused:
                held.enter_context(room.hold(1, caller))
            assert limit in problem_in(refused.value).message
        held.enter_context(room.hold(100, PROVIDER))
    assert room.used == 0


def test_a_ration_that_strangers_have_used_up_serves_each_paying_wallet_its_part():
    ration = TieredRate(1e-9, 500, "calls", "rate")
    for amount, caller in ((500, ANONYMOUS), (10, REGULAR), (10, Caller("0xc", has_paid=True))):
        ration.take(amount, caller)
        with pytest.raises(ApiError):
            ration.take(1, caller)
    ration.take(10**6, PROVIDER)
    ration.refund(4, REGULAR)
    ration.take(4, REGULAR)
    assert ration.left < 1


def test_an_allowance_remembers_only_so_many_wallets(monkeypatch):
    monkeypatch.setattr("piecework.runtime.limits.MAX_KEYS", 3)
    allowance = TokenBucket(0, 1)
    assert all(allowance.take(wallet) for wallet in range(4))
    assert (len(allowance), allowance.take(1), allowance.take(0)) == (3, False, True)


def test_all_of_a_clients_requests_keep_the_pace_on_an_uplink_of_256_kilobits():
    assert body_timeout.slack_after(10, waited=1, received=256_000 // 8 // RELAY_CONCURRENCY) >= 10


def test_a_body_may_pause_but_not_fall_behind():
    second = body_timeout.SLOWEST_BYTES_A_SECOND
    assert body_timeout.slack_after(10, waited=1, received=second) == 10
    assert body_timeout.slack_after(10, waited=2, received=second) == 9
    assert (
        body_timeout.slack_after(10, waited=0, received=10**6 * second) == body_timeout.SILENCE_SECS
    )


def test_a_development_stack_limits_gas_only_if_it_is_asked_to(monkeypatch):
    monkeypatch.setenv("PIECEWORK_MAX_UNPAID_GAS", "1000000000")
    settings = node_settings()
    assert settings.max_unpaid_gas == 10**9
    assert settings.max_wallet_unpaid_gas > 10**9 * SPONSORED_GAS["post"]


async def test_fresh_wallets_burn_no_more_than_the_budget_even_after_a_restart(node, chain):
    limits = {"max_unpaid_gas": 999_999, "max_wallet_unpaid_gas": 2 * SPONSORED_GAS["post"]}
    tighten(node, **limits)
    first, second = [await node.new_customer() for _ in range(2)]
    began = await chain.head()
    for _ in range(2):
        ok(await first.cancel(await first.post()))
    assert refusal_of(await first.submit(await first.order())) == (429, "wallet_gas_budget")
    job_id = await second.post()

    await node.restart(**limits)
    refused = await second.submit(await second.order())
    assert refusal_of(refused) == (429, "gas_budget")
    assert (refused.headers["retry-after"], "999,999 gas" in refused.text) == ("5", True)
    (deposit,) = await second.send_many([await second.deposit_op(1)])
    assert (codes([deposit]), deposit["retry_after"]) == ([(429, "gas_budget")], 5)
    ok(await second.cancel(job_id))
    assert node.limits.rejections == {"gas_budget": 2}

    numbers = range(began + 1, await chain.head() + 1)
    blocks = [await chain.rpc.call("eth_getBlockByNumber", hex(n), False) for n in numbers]
    assert 0 < sum(int(block["gasUsed"], 16) for block in blocks) <= await spent(node) <= 999_999


async def test_paid_and_refused_work_leaves_the_budget_whole_and_earns_credit(
    node, customer, provider
):
    await pay_for_a_job(customer, provider)
    just_one = await node.new_customer((await customer.order()).amount)
    answers = await just_one.send_many([await just_one.order() for _ in range(2)])
    assert codes(answers) == [(201, None), (400, "insufficient_funds")]
    assert await spent(node) == SPONSORED_GAS["post"]
    await provider.claim(answers[0]["body"]["job_id"])
    assert await spent(node) == 0

    await burn(node, node.settings.max_unpaid_gas)
    newcomer = await node.new_customer()
    assert refusal_of(await newcomer.submit(await newcomer.order())) == (429, "gas_budget")
    await pay_for_a_job(customer, provider)
    answers = await customer.send_many([await customer.order() for _ in range(3)])
    assert codes(answers) == [(201, None), (201, None), (429, "gas_budget")]


async def test_an_advance_comes_back_if_it_is_declined_after_its_request_has_ended(
    node, chain, proxy, customer
):
    await node.restart(rpc_url=proxy.url)
    landed = await customer.post()
    order, stopped = await customer.order(expires_in=600), asyncio.Event()

    async def stall(request):
        await stopped.wait()
        return await request.forward()

    proxy.on("eth_estimateGas", stall)
    tighten(node, receipt_timeout_secs=0.01)
    assert (await customer.submit(order)).status_code == 504
    await node.stop()
    stopped.set()
    await chain.advance(601)
    await node.start()
    await eventually(lambda: node.outbox.queued == 0)
    assert (await node.http.get(f"/evm/jobs/{order.job_id}")).status_code == 404
    assert await spent(node) == SPONSORED_GAS["post"]

    await node.database.write(
        sponsored_gas_queries.tidy, int(time.time()) + sponsored_gas_queries.DAY
    )
    assert ((await node.job(landed))["state"], await spent(node)) == (0, SPONSORED_GAS["post"])


@pytest.mark.parametrize(("for_data", "overran"), [(500_000, False), (0, True)])
async def test_gas_that_a_rollup_charges_for_data_is_no_wallets_waste(
    node, customer, proxy, for_data, overran
):
    async def dearer(request):
        if receipt := await request.forward():
            used = int(receipt["gasUsed"], 16) + 500_000
            receipt |= {"gasUsed": hex(used), "gasUsedForL1": hex(for_data)}
        return receipt

    proxy.on("eth_getTransactionReceipt", dearer)
    await node.restart(rpc_url=proxy.url)
    await customer.post()
    assert (await spent(node) > SPONSORED_GAS["post"] + 100_000) == overran


async def test_a_payment_that_is_made_to_fail_is_charged_and_then_not_tried(node, chain, provider):
    wallet = await chain.new_wallet(10**9, coin=True)
    stranger = Customer(node, wallet)
    first, second = await stranger.post(), await stranger.post()
    await chain.automine(False)
    claim = asyncio.create_task(provider.send(await provider.claim_op(first)))
    await eventually(lambda: pending_transactions(chain))
    # Between the simulation and the block, as an owner who outbids the relayer would.
    token = chain.deployment.contracts.usdc
    code = await chain.rpc.call("eth_getCode", token, "latest")
    await chain.rpc.call("anvil_setCode", token, "0x5f5ffd")
    await chain.mine()
    assert (await claim).status_code == 409
    await chain.rpc.call("anvil_setCode", token, code)
    await chain.automine(True)
    assert 21_000 < await spent(node) - 2 * SPONSORED_GAS["post"] < GAS["claim"]

    await burn(node, waste := 10**6, is_waste=True)
    tighten(node, max_unpaid_gas=waste)
    assert refusal_of(await provider.send(await provider.claim_op(second))) == (429, "gas_budget")
    tighten(node, max_unpaid_gas=waste + 1)
    await provider.claim(second)


async def test_a_claim_needs_no_budget_and_only_waste_beyond_the_days_fees_stops_it(node, provider):
    regular, stranger = await node.new_customer(), await node.new_customer()
    await stranger.send_many([await stranger.deposit_op(10**6)])
    first, second = await regular.post(), await stranger.post(prepaid=True)
    await burn(node, limit := node.settings.max_unpaid_gas)
    await provider.claim(first)
    assert await node.database.read(sponsored_gas_queries.wasted, int(time.time())) == 0

    await burn(node, limit, is_waste=True)
    costs = await node.database.read(job_costs.last_day, int(time.time()))
    break_even = Decimal(costs.gas_fees) / 10**6 * WEI_PER_ETH / costs.wei
    tighten(node, coin_price=break_even)
    assert refusal_of(await provider.send(await provider.claim_op(second))) == (429, "gas_budget")
    tighten(node, coin_price=break_even * Decimal("0.99"))
    await provider.claim(second)


async def pending_transactions(chain):
    return int((await chain.rpc.call("txpool_status"))["pending"], 16)


async def test_a_wallet_with_code_pays_by_a_deposit_and_not_in_others_transactions(
    node, chain, customer, provider
):
    job_id = await customer.post()
    await chain.rpc.call("anvil_setCode", customer.address, DELEGATION)
    refused = await provider.send(await provider.claim_op(job_id))
    assert (refusal_of(refused), "gained code" in refused.text) == ((409, "unknown"), True)
    assert codes(await customer.send_many([await customer.deposit_op(10**6)])) == [(201, None)]
    await provider.claim(await customer.post(prepaid=True))


async def test_a_wallets_code_cannot_make_its_deposit_dear(node, chain, customer):
    """The token's code stands in for the wallet's, which the development token never asks."""

    async def deposit(token_code):
        await chain.rpc.call("anvil_setCode", chain.deployment.contracts.usdc, token_code)
        (answer,) = await customer.send_many([await customer.deposit_op(1)])
        return answer["status"], "has code" in answer["body"].get("message", "")

    def burning(gas):
        return f"0x61{gas // 26:04x}5b600190038060035700"

    assert await deposit(burning(MAX_DEPOSIT_GAS)) == (201, False)
    await chain.rpc.call("anvil_setCode", customer.address, DELEGATION)
    assert await deposit(burning(MAX_DEPOSIT_GAS // 2)) == (201, False)
    before = await spent(node)
    assert await deposit(burning(MAX_DEPOSIT_GAS)) == (409, True)
    assert await spent(node) == before

    # It passes a simulation, whose gas price is zero, and burns all its gas in a block.
    head = await chain.head()
    assert await deposit("0x3a15600657fe5b00") == (409, True)
    assert await chain.head() == head + 1
    assert 0 < await spent(node) - before <= 2 * GAS["depositWithAuthorization"]


async def test_an_order_is_charged_once_and_a_batchs_orders_what_they_used(node, chain, customer):
    copies = await customer.send_many([await customer.order()] * 5)
    assert (codes(copies), await spent(node)) == ([(201, None)] * 5, SPONSORED_GAS["post"])

    answers = await customer.send_many([await customer.order() for _ in range(8)])
    receipt = await chain.rpc.call("eth_getTransactionReceipt", answers[0]["body"]["tx_hash"])
    used, charged = int(receipt["gasUsed"], 16), await spent(node) - SPONSORED_GAS["post"]
    assert 0 <= charged - 8 * GAS["cancel"] - used < 8


async def test_a_wallet_that_waits_for_gas_does_not_use_up_the_reads_of_the_chain(
    node, customer, provider, monkeypatch
):
    monkeypatch.setattr(sponsored_gas, "DENIAL_SECS", 10**12)
    tighten(node, max_wallet_unpaid_gas=SPONSORED_GAS["post"])
    node.limits.rpc_calls = TieredRate(1e-9, 8, "calls", "rpc_rate")
    job_id, order = await customer.post(), await customer.order()
    for _ in range(3):
        assert refusal_of(await customer.submit(order)) == (429, "wallet_gas_budget")
    await provider.claim(job_id)
    ok(await customer.submit(order))


async def test_one_request_for_many_wallets_does_not_crowd_itself_out(node):
    wallets = [Customer(node, Wallet(secrets.token_bytes(32))) for _ in range(2 * LOOKUPS_AT_ONCE)]
    node.limits.lookups.size = 2 * LOOKUPS_AT_ONCE
    many = [await each.order(prepaid=True) for each in wallets]
    many += [await each.withdraw_op(1) for each in wallets]
    answers = await wallets[0].send_many(many)
    assert [answer["status"] for answer in answers] == [400] * len(wallets) + [409] * len(wallets)


async def test_the_sdk_waits_for_room_to_deposit(node, customer):
    node.signer_rates.transfers = TokenBucket(0, 0)
    async with AsyncClient(node.deployment, key=customer.wallet, patience=0.3) as client:
        with pytest.raises(NodeError, match="too often"):
            await client.deposit("1")
    assert node.limits.rejections["transfer_rate"] > 1


async def test_the_relayer_keeps_the_coin_for_what_it_let_be_claimed(
    node, chain, customer, provider
):
    first, second, third = [await customer.post() for _ in range(3)]
    relayer, reserve = chain.wallet("relayer").address, node.reserve
    reserve.price_secs = float("inf")
    await provider.claim(first)
    price = reserve.needed // (GAS["claim"] + GAS["submitAndSettle"])
    assert price >= PRICE_MARGIN
    enough = (GAS["claim"] + 2 * GAS["submitAndSettle"]) * price

    await chain.set_coin(relayer, enough - 1)
    refused = await provider.send(await provider.claim_op(second))
    assert refusal_of(refused) == (503, "relayer_funds")
    await chain.set_coin(relayer, enough)
    claims = [await provider.claim_op(job_id) for job_id in (second, third)]
    assert codes(await provider.send_many(claims)) == [(201, None), (503, "relayer_funds")]
    await chain.set_coin(relayer, 2 * GAS["submitAndSettle"] * price)
    assert refusal_of(await customer.submit(await customer.order())) == (503, "relayer_funds")
    await provider.settle(first)
    await provider.settle(second)


async def test_strangers_reads_of_the_chain_are_rationed_and_paid_work_is_not(
    node, customer, provider
):
    node.limits.rpc_calls = ration = TieredRate(1e-9, 8, "calls", "rpc_rate")
    await pay_for_a_job(customer, provider)
    job_id, stranger = await customer.post(), await node.new_customer(0)
    assert ration.left == 8
    answers = [await stranger.submit(await stranger.order()) for _ in range(3)]
    assert [refusal_of(a)[1] for a in answers] == ["insufficient_funds"] * 2 + ["rpc_rate"]

    release = {"job_id": job_id, "seed_wrap": "A" * 107 + "=", "ct_hash": job_id, "issued_at": 1}
    release |= {"response_pubkey": "11" * 32, "signature": "0x" + "11" * 65}
    balances = f"/evm/balances/{customer.address}"
    for refused in (
        await node.http.get(balances),
        await node.http.get(f"/v1/jobs/{job_id}/receipt"),
        await node.http.post("/release", json=release),
        await stranger.upload("result", b"x"),
        await stranger.send(await provider.claim_op(job_id)),
    ):
        assert refusal_of(refused) == (429, "rpc_rate")
    for _ in range(3):
        await customer.post()
    ok(await customer.request("GET", balances))


async def test_a_settle_passes_with_every_limit_exhausted(node, chain, customer, provider):
    await pay_for_a_job(customer, provider)
    settled, handed_back = await customer.post(), await customer.post()
    for job_id in (settled, handed_back):
        await provider.claim(job_id)
    stranger, limits = await node.new_customer(), node.limits
    login = await stranger.login_request()

    await burn(node, 2 * node.settings.max_unpaid_gas)
    tighten(node, max_queued_ops=0)
    node.signer_rates.hand_backs = TokenBucket(0, 0)
    for name in ("rpc_calls", "logins"):
        use_up(node, name)
    for room in (limits.waits, limits.writes, limits.lookups, limits.searches, limits.body_bytes):
        room.size = 0
    limits.connections.most = 4
    idle = [await asyncio.open_connection("127.0.0.1", node.port) for _ in range(8)]
    await eventually(lambda: limits.connections.dropped["too_many_connections"] >= 5)
    await node.http.aclose()
    node.http = type(node.http)(base_url=node.url, timeout=60, trust_env=False, verify=False)

    post = node.http.post
    for code, refused in {
        "login_rate": await post("/auth/session", json=login),
        "too_many_writes": await stranger.submit(await stranger.order()),
        "too_many_waits": await post("/v1/jobs/wait", json={"job_ids": [settled], "wait_secs": 9}),
        "too_many_bodies": await post("/v1/jobs", content=b" " * 100_000),
        "too_many_searches": await node.http.get("/evm/jobs"),
        "too_many_lookups": await node.http.get(f"/evm/balances/{customer.address}"),
    }.items():
        assert (refusal_of(refused), refused.headers["retry-after"]) == ((429, code), "1")

    provider._headers = None
    await provider.poll()
    assert len(ok(await provider.request("GET", "/evm/jobs?state=Claimed"))["jobs"]) == 2
    await provider.settle(settled, b"large" * 100_000)
    await provider.fail(handed_back)
    on_chain = [chain.contracts.job_registry.read("getJob", j) for j in (settled, handed_back)]
    assert [row[4] for row in await asyncio.gather(*on_chain)] == [2, 3]
    for _, writer in idle:
        writer.close()


async def test_the_sdk_loses_nothing_at_a_node_that_strangers_have_filled(node, customer, provider):
    await pay_for_a_job(customer, provider)
    limits = node.limits
    use_up(node, "logins")
    async with AsyncClient(node.deployment, key=customer.wallet, patience=60) as client:
        with ExitStack() as strangers:
            crowd(strangers, limits.writes)
            limits.waits.size = 0
            job_id = (await client.submit("chat", "Hello")).job_id
            result = asyncio.create_task(client.result(job_id))
            await eventually(lambda: limits.rejections["too_many_waits"])
            await provider.answer(job_id, {"said": "Hello"})
            assert (await result).body["said"] == "Hello"
    assert limits.rejections["too_many_writes"] == 1
    assert (await node.get("/evm/jobs/summary", owner=customer.address))["jobs"] == 2


async def test_bodies_count_until_they_are_answered_and_may_not_stall(node, monkeypatch):
    async def start_a_body():
        reader, writer = await asyncio.open_connection("127.0.0.1", node.port)
        writer.write(b"POST /v1/jobs HTTP/1.1\r\ncontent-length: 200000\r\n\r\n" + b" " * 100_000)
        return reader, writer

    room = node.limits.body_bytes
    _, writer = await start_a_body()
    await eventually(lambda: room.used > 60_000)
    writer.close()
    await eventually(lambda: room.used == 0)

    for values, status in ((100_000, 402), (100_001, 413)):
        probe = {"model_id": 1, "sla_secs": 3600, "units_in": 1, "units_out": 1}
        body = json.dumps(probe | {"junk": [0] * (values - 5)})
        assert (await node.http.post("/v1/jobs", content=body)).status_code == status

    monkeypatch.setattr(body_timeout, "SILENCE_SECS", 0.05)
    reader, writer = await start_a_body()
    answer = await reader.read()
    writer.close()
    assert (answer[:12], b"body_too_slow" in answer) == (b"HTTP/1.1 408", True)


async def test_strangers_evict_neither_nonces_nor_the_sessions_of_those_who_matter(
    node, customer, provider, monkeypatch
):
    await pay_for_a_job(customer, provider)
    login = await provider.login_request()
    for _ in range(20):
        await node.get("/auth/nonce", address=provider.address)
    forged = login | {"nonce": login["nonce"][:41] + "f" + login["nonce"][42:]}
    assert (await node.http.post("/auth/session", json=forged)).json()["error"]["param"] == "nonce"
    ok(await node.http.post("/auth/session", json=login))

    async def is_logged_in(actor):
        return (await actor.request("GET", "/v1/batches")).status_code == 200

    actors = [provider, customer, *[await node.new_customer(0) for _ in range(3)]]
    assert all([await is_logged_in(actor) for actor in actors])
    monkeypatch.setattr(credentials, "MAX_UNKNOWN_WALLET_SESSIONS", 2)
    await node.database.write(credentials.remove_expired)
    assert [await is_logged_in(actor) for actor in actors] == [True, True, False, True, True]

    login, late = await customer.login_request(), time.time_ns() + credentials.NONCE_SECS * 10**9
    monkeypatch.setattr(credentials.time, "time_ns", lambda: late)
    assert (await node.http.post("/auth/session", json=login)).json()["error"]["param"] == "nonce"


async def test_a_batch_goes_on_as_the_budget_allows_and_an_early_one_holds_no_turn(
    node, customer, provider, monkeypatch
):
    tighten(node, max_wallet_unpaid_gas=SPONSORED_GAS["post"])
    monkeypatch.setattr("piecework.node.batches.posting.EXPIRY_PATIENCE_SECS", 10_000)
    monkeypatch.setattr(batch_routes, "MAX_UNFINISHED_IN_ALL", 5)
    stranger = await node.new_customer()
    early = await stranger.order(expires_in=MAX_EXPIRY + 10_000)
    file_id = ok(await stranger.upload("batch", jsonl([early])))["id"]
    for run in "abcd":
        ok(await create(stranger, file_id, metadata={"run": run}))
    lines = [await customer.order() for _ in range(2)]
    batch = await Batch.of(customer, lines)
    assert refusal_of(await create(stranger, file_id)) == (429, "node_batches_full")

    async def is_posted(job_id):
        return (await node.http.get(f"/evm/jobs/{job_id}")).is_success

    for line in lines:
        await eventually(lambda job_id=line.job_id: is_posted(job_id), timeout=60)
        await provider.claim(line.job_id)
    assert node.limits.early_orders.used == 0
    listed = ok(await stranger.request("GET", "/v1/batches"))["data"]
    assert [each["request_counts"]["failed"] for each in listed] == [0] * 4
    assert (
        ok(await customer.request("GET", f"/v1/batches/{batch.id}"))["request_counts"]["failed"]
        == 0
    )


async def test_requests_that_wait_for_their_turn_share_a_transaction_but_no_funds(node, customer):
    just_one = await node.new_customer((await customer.order()).amount)
    first, second, other = await just_one.order(), await just_one.order(), await customer.order()
    sending = []
    async with node.order_admission.lock:
        for order in (first, first, second, other):
            sending.append(asyncio.create_task(customer.submit(order)))
            await eventually(lambda: len(node.order_admission.waiting) == len(sending))
    once, again, refused, beside = await asyncio.gather(*sending)
    assert refusal_of(refused) == (400, "insufficient_funds")
    assert ok(once)["tx_hash"] == ok(again)["tx_hash"] == ok(beside)["tx_hash"]
