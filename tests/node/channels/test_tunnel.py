"""The tunnel between clients and workers that cannot listen."""

import asyncio
import json

import aiohttp
import pytest

from piecework.protocol.channels.encryption import MAX_RECORD_BYTES
from piecework.protocol.wire.ops import SetIdentityOp
from tests.node.channels.conftest import connect_worker
from tests.node.cluster.test_cluster import cluster  # noqa: F401
from tests.runtime.scraping import watching
from tests.support import eventually
from tests.support.node import HOUR, Actor, ok

SESSIONS = "/v1/providers/1/sessions"


def knock(http, node, **options):
    return asyncio.ensure_future(http.ws_connect(node.url + SESSIONS, **options))


async def open_session(http, node, control, **options):
    """Return a client's socket and the worker's."""
    client = knock(http, node, **options)
    worker = await http.ws_connect(f"{node.url}/v1/tunnel/{(await control.receive_bytes()).hex()}")
    return await client, worker


async def denial_of(connecting):
    with pytest.raises(aiohttp.WSServerHandshakeError) as denied:
        await connecting
    return denied.value.status, denied.value.headers["x-error-message"]


async def publish(node, evidence, later=0):
    wallet, now = node.chain.wallet("provider"), await node.chain.now() + later
    fields = {"box_key": b"k" * 32, "evidence": json.dumps(evidence).encode(), "issued_at": now}
    signature = wallet.sign(node.domains.set_identity(*fields.values()))
    ok(await Actor(node, wallet).send(SetIdentityOp(**fields, signature=signature)))


async def offer_of(node):
    return (await node.get("/evm/providers/1")).get("channels")


async def stall(source):
    """Send until the other end's silence has stopped this one, and return how many records went."""
    for count in range(2_000):
        sending = asyncio.ensure_future(source.send_bytes(bytes(MAX_RECORD_BYTES)))
        if not (await asyncio.wait([sending], timeout=0.5))[0]:
            return count + 1, sending
    raise AssertionError("The node took 128 MiB that nobody reads.")


async def test_records_pass_both_ways_unchanged_until_one_end_leaves(node, http):
    control = await connect_worker(http, node)
    client, worker = await open_session(http, node, control)
    for source, target in ((client, worker), (worker, client)):
        for record in (b"one", b"", bytes(MAX_RECORD_BYTES)):
            await source.send_bytes(record)
            assert await target.receive_bytes() == record

    await worker.send_bytes(b"last")
    await worker.close()
    assert await client.receive_bytes() == b"last"
    assert (await client.receive()).extra == "the other end has left"
    await eventually(lambda: node.limits.waits.used == 0)
    async with watching(node.metrics) as port:
        page = (await port.get("/metrics")).text
    for line in ("records_total 7", 'sessions_ended_total{reason="closed"} 1', "workers 1"):
        assert f"piecework_tunnel_{line}" in page


async def test_an_offer_is_reachable_with_a_url_or_while_its_worker_is_connected(node, http):
    offer = {"version": 1, "url": None, "withdraw_delay": HOUR}
    await publish(node, {"channels": offer})
    assert await offer_of(node) == offer | {"reachable": False}
    assert (await denial_of(knock(http, node)))[0] == 503
    control = await connect_worker(http, node)
    assert (await offer_of(node))["reachable"]
    await control.close()
    assert not (await offer_of(node))["reachable"]

    await publish(node, {"channels": offer | {"url": "https://worker.invalid"}}, later=1)
    assert (await offer_of(node))["reachable"]
    await publish(node, {"channels": {"version": 2}}, later=2)
    assert await offer_of(node) is None


async def test_only_the_present_operator_is_sent_clients_and_a_token_serves_once(node, http):
    assert (await denial_of(http.ws_connect(f"{node.url}/v1/tunnel")))[0] == 401
    assert (await denial_of(connect_worker(http, node, "client")))[0] == 403
    assert (await denial_of(http.ws_connect(f"{node.url}/v1/providers/9/sessions")))[0] == 404

    control, client = await connect_worker(http, node), knock(http, node)
    url = f"{node.url}/v1/tunnel/{(await control.receive_bytes()).hex()}"
    async with http.ws_connect(url), await client:
        assert "with that token" in (await denial_of(http.ws_connect(url)))[1]

    await node.curate("provider_registry", "setOperator", 1, node.chain.wallet("client").address)
    assert "provider_not_connected" in (await denial_of(knock(http, node)))[1]


async def test_a_bad_record_ends_its_own_session_alone(node, http):
    control = await connect_worker(http, node)
    good, large, text = [await open_session(http, node, control) for _ in range(3)]
    await large[0].send_bytes(bytes(MAX_RECORD_BYTES + 1))
    assert (await large[0].receive()).data == aiohttp.WSCloseCode.MESSAGE_TOO_BIG
    assert (await large[1].receive()).type is aiohttp.WSMsgType.CLOSE
    await text[0].send_str("hello")
    assert "only binary" in (await text[0].receive()).extra
    await good[0].send_bytes(b"still here")
    assert await good[1].receive_bytes() == b"still here"


async def test_a_slow_reader_holds_back_its_sender_loses_nothing_and_delays_no_stop(node, http):
    control = await connect_worker(http, node)
    (slow, sender), (client, worker) = [await open_session(http, node, control) for _ in range(2)]
    count, sending = await stall(sender)
    await client.send_bytes(b"ping")
    assert await worker.receive_bytes() == b"ping"
    for _ in range(count):
        assert len(await slow.receive_bytes()) == MAX_RECORD_BYTES
    await sending

    _, sending = await stall(sender)
    waiting = knock(http, node)
    await control.receive_bytes()
    await node.stop()
    assert "stopping" in (await denial_of(waiting))[1]
    for socket in (client, worker, control):
        assert (await socket.receive()).data == aiohttp.WSCloseCode.SERVICE_RESTART
    assert len(node.limits.connections) == 0
    await asyncio.gather(sending, return_exceptions=True)


@pytest.mark.parametrize(
    ("setting", "who"),
    [
        ("max_sessions", "node"),
        ("max_provider_sessions", "provider"),
        ("max_address_sessions", "address"),
    ],
)
async def test_sessions_are_limited_and_one_that_ends_makes_room(node, http, setting, who):
    await node.restart(**{setting: 1})
    control = await connect_worker(http, node)
    first = await open_session(http, node, control)
    status, message = await denial_of(knock(http, node))
    assert (status, message.startswith(f"This {who} is at its limit of 1 ")) == (429, True)
    if who == "address":
        await open_session(http, node, control, headers={"x-forwarded-for": "2001:db8::1"})
        same_network = knock(http, node, headers={"x-forwarded-for": "2001:db8::2"})
        assert (await denial_of(same_network))[0] == 429

    held = node.limits.waits.used
    await first[0].close()
    await eventually(lambda: node.limits.waits.used < held)
    client, _ = await open_session(http, node, control)
    assert not client.closed


async def test_one_address_cannot_fill_a_node_that_has_few_connections(node, http):
    await node.restart(max_connections=128)
    control = await connect_worker(http, node)
    held = [await open_session(http, node, control) for _ in range(2)]
    status, message = await denial_of(knock(http, node))
    assert (status, message.startswith("This address is at its limit of 2 ")) == (429, True)
    held.append(await open_session(http, node, control, headers={"x-forwarded-for": "192.0.2.1"}))
    assert not any(client.closed for client, _ in held)


async def test_an_address_that_opens_sessions_too_often_holds_up_no_other(node, http):
    for _ in range(2_000):
        if (denial := await denial_of(knock(http, node)))[0] != 503:
            break
    assert (denial[0], "opens sessions too often" in denial[1]) == (429, True)
    other = knock(http, node, headers={"x-forwarded-for": "192.0.2.1"})
    assert "not connected" in (await denial_of(other))[1]


async def test_a_silent_worker_a_slow_handshake_and_an_idle_session_time_out(node, http):
    await node.restart(session_handshake_secs=1, session_idle_secs=0.2)
    control = await connect_worker(http, node)
    (silent, _), (idle, worker) = [await open_session(http, node, control) for _ in range(2)]
    for socket in (idle, worker, idle):
        await socket.send_bytes(b"handshake")
    assert "provider_timeout" in (await denial_of(knock(http, node)))[1]
    assert "handshake took too long" in (await silent.receive()).extra
    await idle.receive_bytes()
    assert "idle" in (await idle.receive()).extra


async def test_a_client_reaches_a_worker_that_another_process_holds(cluster, http):  # noqa: F811
    holder = await cluster.add()
    await publish(holder, {"channels": {"withdraw_delay": HOUR}})
    control = await connect_worker(http, holder)
    other = await cluster.add(process_url="http://second.invalid")
    assert (await offer_of(other))["reachable"]

    client = knock(http, other)
    message = await control.receive_bytes()
    assert message[32:] == b"http://second.invalid"
    path = f"/v1/tunnel/{message[:32].hex()}"
    assert (await denial_of(http.ws_connect(holder.url + path)))[0] == 421
    worker = await http.ws_connect(other.url + path)
    await (await client).send_bytes(b"hello")
    assert await worker.receive_bytes() == b"hello"

    await control.close()

    async def is_gone():
        return not (await offer_of(other))["reachable"]

    await eventually(is_gone)
