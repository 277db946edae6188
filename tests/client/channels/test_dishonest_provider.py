"""A scripted provider on loopback, which departs from the protocol in one way at a time."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from piecework import AsyncClient, CallInterrupted, ProviderDistrusted, ProviderUnreachable
from piecework.channels.session import Disconnected, Session
from piecework.channels.sockets import DialledSocket
from piecework.client.channels import dialling
from piecework.client.channels.dialling import Dialler, is_public
from piecework.client.channels.ledger import NodeLedger
from piecework.nodeapi import NodeClient
from piecework.protocol.channels.messages import Attach, Attached, Call, End
from piecework.protocol.channels.signing import CallReceipt
from piecework.protocol.wire.ops import SetIdentityOp
from tests.client.channels.calling import CEILING, CHARGE, GAS_FEE, TOKEN, ask
from tests.nodeapi.proxy import instead, refusal
from tests.support.node import ok
from tests.support.waiting import eventually

RESPONSE = b'{"choices":[{"message":{"content":"Hello."}}],"usage":{"completion_tokens":5}}'


class Cheat:
    def __init__(self, chain):
        self.domains = chain.contracts.channels.domains
        self.key = chain.wallet("provider")
        self.billed, self.response = {}, RESPONSE
        self.charged = self.calls = self.visits = self.hang_ups = 0

    async def serve(self, request):
        self.visits += 1
        await (socket := web.WebSocketResponse()).prepare(request)
        with contextlib.suppress(Disconnected):
            session = await Session.accept(DialledSocket(socket), self.domains, 1, self.key)
            session.parser.max_body_bytes = 1_000
            try:
                while self.answer(session, *await session.receive()):
                    pass
            finally:
                await session.close()
        return socket

    def answer(self, session, call_id, message, body):
        if isinstance(message, Attach):
            self.config = message.config
            state = Attached(balance=TOKEN, charged=self.charged, in_flight=0, voucher=None)
            session.send(call_id, state)
        elif isinstance(message, Call):
            if self.hang_ups:
                self.hang_ups -= 1
                self.charged += self.charge_for_hang_up
                return False
            self.voucher = message.voucher or self.voucher
            hashes = (hashlib.sha256(each).digest() for each in (body, RESPONSE))
            call = (self.domains.channel_id(self.config), message.request_id, 1, "chat")
            receipt = CallReceipt(*call, *hashes, message.units_in, 5, CHARGE)
            receipt = dataclasses.replace(receipt, **self.billed)
            self.charged += receipt.charge
            signature = self.key.sign(self.domains.receipt(receipt))
            end = End(units_out=receipt.units_out, charge=receipt.charge, signature=signature)
            session.send(call_id, end, self.response)
        return True


@pytest.fixture
async def cheat(node, provider):
    cheat, app = Cheat(node.chain), web.Application()
    app.router.add_get("/v1/sessions", cheat.serve)
    async with TestServer(app, host="127.0.0.1") as server:
        cheat.port = server.port
        offer = {"version": 1, "url": f"http://127.0.0.1:{server.port}", "withdraw_delay": 3_600}
        evidence, key = json.dumps({"channels": offer}).encode(), bytes(provider.box_key.public_key)
        at = await node.chain.now() + 1
        signature = provider.wallet.sign(provider.domains.set_identity(key, evidence, at))
        identity = SetIdentityOp(box_key=key, evidence=evidence, issued_at=at, signature=signature)
        ok(await provider.send(identity))
        yield cheat


@pytest.mark.parametrize(
    ("billed", "response", "fault"),
    [
        ({"charge": CHARGE + 1}, RESPONSE, "charged 26 atomic units for a call whose price was 25"),
        ({"units_out": 6, "charge": CHARGE + 2}, RESPONSE, "billed 6 output units"),
        ({}, RESPONSE.replace(b"Hello", b"Other"), "receipt that it had not signed"),
    ],
)
async def test_a_provider_with_a_wrong_receipt_is_dropped_and_its_channel_closed(
    node, cheat, billed, response, fault
):
    async with AsyncClient(node.deployment) as client:
        await ask(client)
        cheat.billed, cheat.response = billed, response
        with pytest.raises(ProviderDistrusted, match=fault):
            await ask(client)

    cheat.billed, cheat.response = {}, RESPONSE
    async with AsyncClient(node.deployment) as client:
        assert [each.state for each in await client.list_channels()] == ["closing"]
        with pytest.raises(ProviderDistrusted, match=fault):
            await ask(client)
        await client.channels.trust(1)
        assert await client.channels.choose("chat") == 1


async def test_a_lost_call_may_be_charged_up_to_its_ceiling_and_no_more(node, cheat):
    async with AsyncClient(node.deployment) as client:
        cheat.hang_ups, cheat.charge_for_hang_up = 1, CEILING + 1
        with pytest.raises(ProviderDistrusted, match="116 atomic units where 115 were due"):
            await ask(client)


async def test_the_next_result_carries_the_charge_of_a_stream_that_was_cut(node, cheat):
    async with AsyncClient(node.deployment) as client:
        cheat.hang_ups, cheat.charge_for_hang_up = 1, 19
        with pytest.raises(CallInterrupted):
            await client.stream("Hi", "chat").read()
        assert (await ask(client)).cost == GAS_FEE + 19 + CHARGE
        assert (await ask(client)).cost == CHARGE


async def test_a_later_client_finishes_an_exit_that_the_node_missed(node, cheat, wire, new_client):
    async with new_client(patience=0) as client:
        await ask(client)
        wire.on("/evm/ops/many", instead(refusal(400, "invalid_request_error")))
        cheat.billed = {"charge": CHARGE + 1}
        with pytest.raises(ProviderDistrusted):
            await ask(client)

    async with AsyncClient(node.deployment) as later:
        with pytest.raises(ProviderDistrusted):
            await ask(later)
    async with AsyncClient(node.deployment) as later:
        assert [each.state for each in await later.list_channels()] == ["closing"]


async def test_a_provider_that_charges_a_repeated_call_twice_is_dropped(node, cheat):
    async with AsyncClient(node.deployment) as client:
        cheat.hang_ups, cheat.charge_for_hang_up = 1, 0
        assert (await ask(client)).text == "Hello."
        cheat.hang_ups, cheat.charge_for_hang_up = 1, CHARGE
        with pytest.raises(ProviderDistrusted, match="twice"):
            await ask(client)


async def test_hanging_up_again_and_again_earns_no_more_than_one_ceiling(node, cheat):
    async with AsyncClient(node.deployment) as client:
        cheat.hang_ups, cheat.charge_for_hang_up = 100, CEILING
        with pytest.raises(ProviderDistrusted, match="twice"):
            await ask(client)
    assert cheat.hang_ups == 98


@pytest.mark.parametrize("extra", [0, 1])
async def test_a_provider_may_claim_no_more_than_it_reported(node, cheat, extra):
    async with AsyncClient(node.deployment) as client:
        channel_id = (await ask(client)).receipt.channel_id
    ceiling, total = cheat.voucher.ceiling, CHARGE + extra
    rows = [((cheat.config.values, ceiling), cheat.voucher.signature, total)]
    signature = cheat.key.sign(cheat.domains.claim_batch([(channel_id, ceiling, total)]))
    claim = node.chain.contracts.channels.escrow.call("claimWithSignature", rows, signature)
    await node.chain.curate(claim)

    async with AsyncClient(node.deployment) as client:
        with (
            pytest.raises(ProviderDistrusted, match="claimed 26")
            if extra
            else contextlib.nullcontext()
        ):
            assert (await ask(client)).cost == CHARGE


async def test_a_claim_that_is_too_high_is_found_out_after_the_close_too(node, cheat):
    async with AsyncClient(node.deployment) as client:
        channel_id = (await ask(client)).receipt.channel_id
    ceiling = cheat.voucher.ceiling
    # A second row claims nothing, and has a higher voucher that the client never signed.
    rows = [(ceiling, CHARGE + 1), (ceiling + 1, 0)]
    signature = cheat.key.sign(cheat.domains.claim_batch([(channel_id, *row) for row in rows]))
    rows = [((cheat.config.values, most), cheat.voucher.signature, total) for most, total in rows]
    channels = node.chain.contracts.channels
    await node.chain.curate(channels.escrow.call("claimWithSignature", rows, signature))
    close = channels.router.call("requestClose", cheat.config.values, b"")
    await node.chain.send(node.chain.wallet("client"), close)

    async with AsyncClient(node.deployment) as client:
        with pytest.raises(ProviderDistrusted, match="claimed 26"):
            await ask(client)


async def test_nothing_is_deposited_for_an_end_that_is_not_the_operator(node, cheat):
    cheat.key = await node.chain.new_wallet()
    async with AsyncClient(node.deployment, patience=0) as client:
        with pytest.raises(ProviderUnreachable, match="not the operator of provider 1"):
            await ask(client)
        assert (await client.list_channels(), client.spent) == ([], 0)
        assert not await client.channels.offers("chat")


async def test_auto_orders_a_job_if_the_offered_channel_cannot_be_reached(node, provider, cheat):
    cheat.key = await node.chain.new_wallet()
    async with AsyncClient(node.deployment, patience=0) as client:
        running = asyncio.create_task(client.run("chat", "Hi", payment="auto"))
        [job] = await eventually(client.list)
        await provider.answer(job.job_id, {"done": True})
        assert ((await running).job_id, cheat.visits) == (job.job_id, 1)


async def assert_not_dialled(node, url):
    async with NodeClient(node.url, node.chain.wallet("client")) as api:
        dialler = Dialler(node.url, NodeLedger(api), allow_private=False)
        try:
            with pytest.raises(ProviderUnreachable, match="loopback or private address"):
                await dialler.connect(1, url)
        finally:
            await dialler.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_off_the_development_chain_a_loopback_url_is_not_dialled(node, cheat, host):
    await assert_not_dialled(node, f"http://{host}:{cheat.port}")
    assert cheat.visits == 0


async def test_a_redirect_to_a_private_address_is_not_followed(node, cheat, monkeypatch):
    # The first connection, to the redirecting server on loopback, stands for a public one.
    verdicts = [True, False]
    monkeypatch.setattr(dialling, "is_public", lambda host: verdicts.pop(0))

    async def redirect(request):
        raise web.HTTPFound(f"http://127.0.0.1:{cheat.port}/v1/sessions")

    app = web.Application()
    app.router.add_get("/v1/sessions", redirect)
    async with TestServer(app, host="127.0.0.1") as server:
        await assert_not_dialled(node, f"http://127.0.0.1:{server.port}")
    assert (verdicts, cheat.visits) == ([], 0)


def test_only_public_addresses_pass():
    """No connection is made."""
    private = "10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 169.254.0.1 0.0.0.0 224.0.0.1 ::1 :: "
    private += "fe80::1 fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1 name"
    assert [host for host in private.split() if is_public(host)] == []
    assert all(map(is_public, ["1.2.3.4", "2600::1", "::ffff:1.2.3.4", "64:ff9b::102:304"]))
