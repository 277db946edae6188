import asyncio
import secrets

import pytest

from piecework.nodeapi import (
    BadAnswer,
    NodeClient,
    NodeError,
    NodeUnreachable,
    NotFound,
    OpRejected,
    OutcomeUnknown,
    ResponseTooLarge,
)
from piecework.nodeapi.http import MAX_SHORT_REQUESTS
from piecework.nodeapi.retries import ATTEMPTS
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import cid_of
from piecework.protocol.wire.base import MAX_INLINE_BYTES, MAX_SMALL_BLOB_BYTES
from piecework.protocol.wire.discovery import Models
from piecework.protocol.wire.jobs import WaitAnswer, WaitRequest
from piecework.protocol.wire.ops import CancelOp, RequestCapacityOp
from tests.nodeapi.proxy import NodeProxy, afterwards, editing, instead, refusal
from tests.support.http import HANG_UP, Reply
from tests.support.waiting import eventually

MANY = "/evm/ops/many"


@pytest.fixture
async def wire(node):
    async with NodeProxy(node.url) as proxy:
        yield proxy


@pytest.fixture
async def client(wire, chain):
    async with NodeClient(wire.url, chain.wallet("client")) as client:
        yield client


@pytest.fixture
async def operator(wire, chain):
    async with NodeClient(wire.url, chain.wallet("provider"), role="provider") as client:
        yield client


def capacity(client, n):
    def sign(issued_at):
        signature = client.wallet.sign(client.domains.request_capacity(n, issued_at))
        return RequestCapacityOp(n=n, issued_at=issued_at, signature=signature)

    return client.relay_dated(sign)


async def test_concurrent_operations_share_a_request_and_keep_their_own_responses(
    client, wire, customer
):
    orders = [await customer.order() for _ in range(3)]
    forged = orders[1].model_copy(update={"signature": orders[0].signature})
    first, refused, last = await asyncio.gather(
        *map(client.relay, (orders[0], forged, orders[2])), return_exceptions=True
    )

    assert (first["job_id"], last["job_id"]) == (orders[0].job_id, orders[2].job_id)
    assert (refused.status, refused.code) == (400, "invalid_order_signature")
    assert [request.path for request in wire.requests] == ["/evm/chain", MANY]


async def test_a_payload_is_uploaded_only_past_the_inline_limit(client, wire, customer):
    for size, uploads in ((MAX_INLINE_BYTES, 0), (MAX_INLINE_BYTES + 1, 1)):
        order = await customer.order(sealed=b"\x01" + secrets.token_bytes(size - 1))
        await client.relay(order)
        assert len(wire.seen("/v1/files")) == uploads
    assert await client.download(order.task_cid) == order.container


async def test_a_download_is_checked_against_its_name_and_its_bound(client, wire, customer):
    order = await customer.order()
    await client.relay(order)
    size = len(order.container)
    assert await client.download(order.task_cid, max_bytes=size) == order.container
    with pytest.raises(ResponseTooLarge):
        await client.download(order.task_cid, max_bytes=size - 1)
    with pytest.raises(NotFound):
        await client.download(cid_of(b"never stored"))
    with pytest.raises(BadAnswer, match="not a CID"):
        await client.download("../evm/chain")

    wire.on(f"/ipfs/{order.task_cid}", instead(Reply(200, b"something else")))
    with pytest.raises(BadAnswer, match="other bytes"):
        await client.download(order.task_cid)


async def test_small_blobs_share_a_request_and_are_checked_one_by_one(client, wire, customer):
    sizes = (100, 200, MAX_SMALL_BLOB_BYTES, MAX_SMALL_BLOB_BYTES + 1)
    blobs = [b"\x01" + secrets.token_bytes(size - 1) for size in sizes]
    await customer.send_many([await customer.order(sealed=blob) for blob in blobs])
    cids = [cid_of(blob) for blob in blobs]
    assert await asyncio.gather(*map(client.download, cids)) == blobs
    asked = [request.path for request in wire.requests if request.path != "/evm/chain"]
    assert asked == ["/v1/blobs", f"/ipfs/{cids[-1]}"]

    wire.on("/v1/blobs", editing(lambda body: body["blobs"].update({cids[0]: "Zm9yZ2Vk"})))
    limited = client.download(cids[1], max_bytes=sizes[1] - 1)
    downloads = (client.download(cids[0]), limited, client.download(cid_of(b"never stored")))
    failures = await asyncio.gather(*downloads, return_exceptions=True)
    assert [type(failure) for failure in failures] == [BadAnswer, ResponseTooLarge, NotFound]


async def test_a_stale_operation_is_signed_again_at_the_chains_time(client, wire, customer, chain):
    job_id = await customer.post(expires_in=80_000)
    await client.connect()
    await chain.advance(5_000)

    def sign(issued_at):
        signature = client.wallet.sign(client.domains.cancel(job_id, issued_at))
        return CancelOp(job_id=job_id, issued_at=issued_at, signature=signature)

    await customer.node.sync()
    assert (await client.relay_dated(sign))["tx_hash"]
    stale, *_, fresh = wire.ops()
    assert fresh["issued_at"] - stale["issued_at"] >= 4_999


async def test_two_changes_within_a_second_both_land(operator, chain):
    for n in (5, 7):
        await capacity(operator, n)
    assert await chain.contracts.provider_registry.read("effectiveCap", 1) == 7


async def test_a_lapsed_session_is_renewed_once_for_all_callers(client, wire):
    await client.session()
    lapsed = refusal(401, "authentication_error", code="invalid_session")
    wire.on("/v1/files", instead(lapsed), times=3)
    await asyncio.gather(*(client.upload(bytes([n]), "result") for n in range(3)))
    assert len(wire.seen("/auth/session")) == 2

    wire.on("/v1/files", instead(lapsed))
    with pytest.raises(NodeError, match="authentication_error"):
        await client.upload(b"x", "result")


async def test_a_providers_operation_survives_a_session_that_the_node_forgot(operator, wire):
    async def with_an_unknown_token(request):
        request.headers["authorization"] = "Bearer vorq_sess_unknown"
        return await request.forward()

    wire.on(MANY, with_an_unknown_token, times=1)
    assert (await capacity(operator, 5))["status"] == "success"
    assert len(wire.seen("/auth/session")) == 2


async def test_only_what_changed_nothing_is_retried_and_not_for_ever(client, wire, customer):
    not_ready = refusal(503, "not_ready", retryable=True)
    wire.on(MANY, instead(not_ready), times=1)
    await client.relay(await customer.order())
    assert len(wire.seen(MANY)) == 2

    order = await customer.order()
    wire.on(MANY, afterwards(HANG_UP), times=1)
    with pytest.raises(OutcomeUnknown):
        await client.relay(order)
    with pytest.raises(OpRejected) as repeat:
        await client.relay(order)
    assert (repeat.value.code, len(wire.seen(MANY))) == ("DuplicateJob", 4)

    wire.on("/v1/models", instead(HANG_UP))
    with pytest.raises(NodeUnreachable):
        await client.get("/v1/models", Models)
    # aiohttp itself repeats a read, and never a POST, when the connection drops.
    assert ATTEMPTS <= len(wire.seen("/v1/models")) <= 2 * ATTEMPTS


async def test_long_polls_keep_no_other_request_waiting(client, wire, customer):
    wait = WaitRequest(job_ids=[await customer.post()], wait_secs=60)
    polls = [
        asyncio.create_task(
            client.call("POST", "/v1/jobs/wait", WaitAnswer, body=wait, held_secs=60)
        )
        for _ in range(2 * MAX_SHORT_REQUESTS)
    ]
    await eventually(lambda: len(wire.seen("/v1/jobs/wait")) == len(polls))
    assert (await client.get("/v1/models", Models)).data
    assert not any(poll.done() for poll in polls)

    await customer.cancel(wait.job_ids[0])
    await asyncio.gather(*polls)


async def test_a_node_that_changes_deployment_is_rejected(client, wire):
    await client.connect()
    wire.on("/evm/chain", editing(lambda info: info.update(chain_id=1)))
    with pytest.raises(BadAnswer, match="another deployment"):
        await client.refresh()


@pytest.mark.parametrize("reply", [Reply(200, b"<html>"), Reply(404, b"No"), Reply(200, {})])
async def test_a_server_that_is_no_node_is_named_as_such(client, wire, reply):
    wire.on("/evm/chain", instead(reply))
    with pytest.raises(BadAnswer, match="Check the URL"):
        await client.connect()


async def test_loopback_traffic_avoids_the_environments_proxy(node, wire, chain, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", wire.url)
    async with NodeClient(node.url, chain.wallet("client")) as client:
        await client.connect()
    assert wire.requests == []


async def test_a_dead_node_is_named_without_the_urls_password(node, chain):
    await node.stop()
    async with NodeClient(
        node.url.replace("//", "//me:hunter2@"), chain.wallet("client")
    ) as client:
        with pytest.raises(NodeUnreachable, match=f"No node answers at {node.url} .*piecework dev"):
            await client.connect()


@pytest.mark.parametrize("url", ["", "127.0.0.1:8402", "ftp://127.0.0.1", "http://127.0.0.1:99999"])
async def test_a_url_that_cannot_work_is_rejected(chain, url):
    with pytest.raises(InvalidInput, match="URL looks like"):
        NodeClient(url, chain.wallet("client"))
