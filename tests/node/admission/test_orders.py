"""What the node checks before its relayer pays for an order."""

import asyncio
import base64

import pytest

from piecework.node.market import job_queries
from piecework.protocol.ids import cid_of, from_hex, to_hex
from piecework.protocol.typed_data import digest
from piecework.runtime.limits import TokenBucket
from tests.support.node import CHAT, DAY, HOUR, ok, refusal_of, wire
from tests.support.writes import WritePath

ESCROW = 32_121
PROBE = {"model_id": CHAT, "sla_secs": HOUR, "units_in": 100, "units_out": 1000}


async def candidates(node, **changes):
    response = await node.http.post("/v1/jobs", json=PROBE | changes)
    assert response.status_code == 402
    return [candidate["provider_id"] for candidate in response.json()["candidates"]]


async def test_a_probe_names_the_cheapest_provider_first(node, provider):
    await node.new_provider(rate_out=1_000_000)
    assert await candidates(node) == [2, 1]
    assert await candidates(node, designated=1) == [1]
    assert await candidates(node, max_rate_out="2") == [2, 1]
    assert await candidates(node, max_rate_out="1.999999") == [2]
    assert await candidates(node, sla_secs=60) == []


@pytest.mark.parametrize(
    "change",
    [("setListed", 1, False), ("setAllowedModels", 1, [2], False), ("setCapacityCeiling", 1, 0)],
    ids=lambda change: change[0],
)
async def test_a_probe_leaves_out_a_provider_that_could_not_claim(node, provider, change):
    assert await candidates(node) == [1]
    await node.curate("provider_registry", *change)
    assert await candidates(node, include_busy=True) == []


async def test_a_full_provider_is_named_only_on_request(node, provider):
    await provider.poll(free=0)
    assert await candidates(node) == []
    assert await candidates(node, include_busy=True) == [1]


async def test_a_quote_gives_the_exact_authorisation_and_stores_nothing(node, chain, customer):
    order = await customer.order(located=False)
    response = await customer.submit(order, auth_sig=None, container=None)
    contracts = chain.deployment.contracts
    assert response.status_code == 402
    assert response.json()["quote"] == {
        "cap": "0.0021",
        "fee_bps": 100,
        "fee": "0.000021",
        "gas_fee": "0.03",
        "amount": "0.032121",
        "authorization": {
            "domain": {
                "name": "USDC",
                "version": "2",
                "chainId": 31337,
                "verifyingContract": contracts.usdc,
            },
            "to": contracts.job_registry,
            "value": ESCROW,
            "valid_after": 0,
            "valid_before": order.expires_at + 1,
            "nonce": order.job_id,
        },
    }
    assert (await node.http.get(f"/v1/jobs/{order.job_id}")).status_code == 404


def b64(data):
    return base64.b64encode(data).decode()


async def test_a_bad_submission_is_rejected_with_its_cause_and_costs_no_gas(node, chain, customer):
    order, other = await customer.order(located=False), wire(await customer.order())
    head = await chain.head()
    for change, code, param in [
        ({"job_id": other["job_id"]}, None, "job_id"),
        ({"sla_secs": 60}, None, "sla_secs"),
        ({"model_id": 99}, None, "model_id"),
        ({"rate_in": 1}, None, "rate_in"),
        ({"rate_in": "0.0000001"}, None, "rate_in"),
        ({"units_in": "100"}, None, "units_in"),
        ({"units_in": 2**32}, None, "units_in"),
        ({"container": "not base64"}, None, "container"),
        ({"prepaid": True}, None, "auth_sig"),
        ({"rate_out": "9" * 20}, "cap_overflow", None),
        ({"signature": other["signature"]}, "invalid_order_signature", "signature"),
        ({"units_out": 999}, "invalid_order_signature", "signature"),
        ({"auth_sig": other["auth_sig"]}, "invalid_payment_signature", "auth_sig"),
        ({"auth_sig": None}, "container_without_payment", "auth_sig"),
        ({"rate_in": None, "rate_out": None}, None, "rate_in"),
        ({"container": None}, "container_required", "container"),
        ({"container_cid": cid_of(b"x")}, "container_ambiguous", "container"),
        ({"container": None, "container_cid": "../x"}, "unknown_container", "container_cid"),
        ({"container": b64(b"\x01" * 80)}, "too_short", "container"),
        ({"container": b64(b"\x02" * 81)}, "bad_version", "container"),
        ({"container": other["container"]}, "commitment_mismatch", "container"),
    ]:
        response = await customer.submit(order, **change)
        assert refusal_of(response) == (400, code), change
        assert response.json()["error"]["param"] == param, change
        assert response.headers["x-vorq-retryable"] == "false"
    assert await chain.head() == head
    assert (await customer.submit(order)).status_code == 201


async def test_a_signed_location_must_be_the_containers(customer):
    order, elsewhere = await customer.order(), cid_of(b"elsewhere")
    swapped = await customer.submit(order, task_cid=elsewhere)
    assert refusal_of(swapped) == (400, "invalid_order_signature")
    signature = "0x" + customer.wallet.sign(customer.domains.order(order.order, elsewhere)).hex()
    mistaken = await customer.submit(order, task_cid=elsewhere, signature=signature)
    assert refusal_of(mistaken) == (400, "location_mismatch")


async def test_an_order_on_the_expiry_limit_posts_on_a_chain_that_has_been_idle(chain, customer):
    await chain.advance(5 * HOUR, mine=False)
    await chain.now()
    assert (await customer.submit(await customer.order(expires_in=DAY))).status_code == 201


async def test_an_order_just_past_the_expiry_limit_is_held_until_it_fits(customer):
    assert (await customer.submit(await customer.order(expires_in=DAY + 2))).status_code == 201
    for expires_in in (DAY + 20, 0):
        refused = await customer.submit(await customer.order(expires_in=expires_in))
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "expires_at")


@pytest.mark.parametrize("prepaid", [False, True])
async def test_an_amount_from_before_a_fee_change_gets_a_new_quote(node, customer, prepaid):
    order = await customer.order(prepaid=prepaid)
    await node.curate("job_registry", "setFees", 0, 5)
    response = await customer.submit(order)
    assert (response.status_code, response.json()["quote"]["amount"]) == (409, "0.002105")


async def test_the_same_submission_twice_is_posted_once(node, chain, customer):
    order, head = await customer.order(), await chain.head()
    answers = await asyncio.gather(*(customer.submit(order) for _ in range(3)))
    assert len({a.json()["tx_hash"] for a in answers if a.status_code == 201}) == 1
    assert refusal_of(await customer.submit(order)) == (409, "DuplicateJob")
    assert await chain.head() == head + 1


async def test_a_wallet_must_cover_the_escrow_to_the_last_unit(node):
    short = await node.new_customer(ESCROW - 1)
    refused = await short.submit(await short.order())
    assert refusal_of(refused) == (400, "insufficient_funds")
    assert "holds 0.03212, and this order needs 0.032121" in refused.json()["error"]["message"]
    assert await (await node.new_customer(ESCROW)).post()


async def test_orders_sent_together_cannot_promise_the_same_funds(node):
    customer = await node.new_customer(3 * ESCROW)
    orders = [await customer.order() for _ in range(8)]
    answers = await asyncio.gather(*map(customer.submit, orders))
    assert sorted(answer.status_code for answer in answers) == [201] * 3 + [400] * 5

    ok(await customer.cancel(next(a for a in answers if a.is_success).json()["job_id"]))
    assert await customer.post()


async def test_a_wallets_balance_is_read_only_if_it_has_other_orders(node, chain, proxy):
    def balance_reads():
        calls = (each.params[0] for each in proxy.requests if each.method == "eth_call")
        return sum(call["data"] == balance_of for call in calls)

    customer = await node.new_customer(2 * ESCROW)
    balance_of = to_hex(chain.contracts.usdc.call("balanceOf", customer.address).data)
    await node.restart(rpc_url=proxy.url)
    await customer.post()
    assert balance_reads() == 0
    await customer.post()
    assert balance_reads() == 1
    refused = await customer.submit(await customer.order())
    assert refusal_of(refused) == (400, "insufficient_funds")
    assert "holds 0.064242, and this order needs 0.032121, beside 0.064242" in refused.text


async def test_the_balance_that_a_second_order_needs_is_read_within_the_limit_on_lookups(
    node, chain, proxy
):
    async def note(request):
        if request.params[0]["data"] == balance_of:
            held.append(node.limits.lookups.used)
        return await request.forward()

    customer, held = await node.new_customer(2 * ESCROW), []
    balance_of = to_hex(chain.contracts.usdc.call("balanceOf", customer.address).data)
    await node.restart(rpc_url=proxy.url)
    await customer.post()
    proxy.on("eth_call", note)
    await customer.post()
    assert held == [1]

    async def leave_no_room(request):
        node.limits.lookups.size = 0
        return await request.forward()

    proxy.on("eth_getCode", leave_no_room)
    assert refusal_of(await customer.submit(await customer.order())) == (429, "too_many_lookups")


async def test_a_prepaid_order_needs_a_balance_and_not_a_wallet(customer):
    refused = await customer.submit(await customer.order(prepaid=True))
    assert refusal_of(refused) == (400, "insufficient_funds")
    assert "prepaid balance" in refused.json()["error"]["message"]


async def test_a_cancelled_payment_is_refused_and_one_that_a_claim_spent_fails_no_other_order(
    chain, customer, provider, monkeypatch
):
    order, token = await customer.order(), chain.contracts.usdc
    terms = (customer.address, from_hex(order.job_id))
    cancel = "CancelAuthorization(address authorizer,bytes32 nonce)"
    signed = customer.wallet.sign(digest(await token.read("DOMAIN_SEPARATOR"), cancel, *terms))
    v_r_s = signed[64], signed[:32], signed[32:64]
    await chain.curate(token.call("cancelAuthorization", *terms, *v_r_s))
    assert refusal_of(await customer.submit(order)) == (400, "payment_refused")

    claimed = await customer.order()
    await provider.claim(ok(await customer.submit(claimed))["job_id"])
    # As if the index had yet to see it.
    monkeypatch.setattr(job_queries, "progress_by_id", lambda *_: {})
    fresh, repeat = await customer.send_many([await customer.order(), claimed])
    assert (fresh["status"], repeat["body"]["error"]["code"]) == (201, "DuplicateJob")


async def test_a_payment_that_the_token_would_refuse_is_not_posted(node, chain, customer):
    await node.curate("usdc", "blacklist", customer.address)
    assert refusal_of(await customer.submit(await customer.order())) == (400, "payment_refused")

    delegated = await node.new_customer()
    await chain.rpc.call("anvil_setCode", delegated.address, "0xef0100" + "11" * 20)
    refused = await delegated.submit(await delegated.order())
    assert refusal_of(refused) == (400, "payer_has_code")
    assert "prepaid" in refused.json()["error"]["message"]


async def test_a_wallets_open_orders_are_limited(node, customer):
    await node.restart(max_open_orders=2)
    answers = await customer.send_many([await customer.order() for _ in range(3)])
    assert [answer["status"] for answer in answers] == [201, 201, 429]
    assert answers[2]["body"]["error"]["code"] == "too_many_open_orders"
    assert await (await node.new_customer()).post()


async def test_a_wallets_rate_of_orders_is_limited(node, customer):
    WritePath(node).rates.orders = TokenBucket(per_second=0, burst=1)
    await customer.post()
    refused = await customer.submit(await customer.order())
    assert refusal_of(refused) == (429, "order_rate")
    assert refused.headers["x-vorq-retryable"] == "true"


async def test_a_transfer_must_be_signed_by_its_owner(node, customer):
    unknown = await node.new_customer()
    forged = [
        op.model_copy(update={"owner": customer.address})
        for op in (await unknown.deposit_op(5), await unknown.withdraw_op(5))
    ]
    codes = [answer["body"]["error"]["code"] for answer in await unknown.send_many(forged)]
    assert codes == ["invalid_payment_signature"] * 2
