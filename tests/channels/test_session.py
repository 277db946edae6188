"""A session, through a relay that the test controls."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from piecework.channels import session as sessions
from piecework.channels.session import MAX_UNREAD_BYTES, Disconnected, Session
from piecework.keys.wallet import Wallet
from piecework.protocol.channels.encryption import (
    MAX_RECORD_BYTES,
    VERSION,
    ClientHandshake,
    answer_hello,
)
from piecework.protocol.channels.frames import MAX_BODY_BYTES, Frame, ProtocolError
from piecework.protocol.channels.messages import Cancel, Chunk, Credit
from piecework.protocol.channels.signing import ChannelDomains
from tests.support.waiting import eventually

DOMAINS = ChannelDomains(31337, *("0x" + f"{n}" * 40 for n in range(1, 4)))
PROVIDER, OPERATOR = 7, Wallet(b"\1" * 32)
FIELD = 2**255 - 19
ORDER_8 = 325606250916557431795983626356110631294008115727848805560023387167927233504
LOW_ORDER = [n.to_bytes(32, "little") for n in (0, 1, ORDER_8, FIELD - 1, FIELD, FIELD + 1)]


class End:
    """One end of a connection. The test moves messages from its outbox to another's inbox."""

    def __init__(self):
        self.inbox, self.outbox = asyncio.Queue(), asyncio.Queue(1)

    async def send(self, data):
        await self.outbox.put(data)

    async def receive(self):
        if (data := await self.inbox.get()) is None:
            raise Disconnected("The connection was closed.")
        return data

    async def close(self):
        self.inbox.put_nowait(None)


async def forward(source, target, change=lambda data: data):
    target.inbox.put_nowait(change(data := await source.outbox.get()))
    return data


def connect(end):
    return asyncio.create_task(Session.connect(end, DOMAINS, PROVIDER, OPERATOR.address))


def accept(end, domains=DOMAINS, provider=PROVIDER, operator=OPERATOR):
    return asyncio.create_task(Session.accept(end, domains, provider, operator))


class Pair:
    async def open(self, stack):
        self.near, self.far = End(), End()
        opening = asyncio.gather(connect(self.near), accept(self.far))
        await forward(self.near, self.far)
        self.reply = await forward(self.far, self.near)
        await forward(self.near, self.far)
        self.client, self.worker = await opening
        stack.push_async_callback(self.client.close)
        stack.push_async_callback(self.worker.close)
        return self

    async def record(self, call_id, body=b"secret"):
        """Return the record of a frame from the worker, without delivering it."""
        self.worker.send(call_id, Chunk(), body)
        return await self.far.outbox.get()


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def pair(stack):
    return await Pair().open(stack)


async def test_frames_sent_together_share_a_record_that_the_relay_cannot_read(pair):
    pair.worker.send(1, Chunk(), b"secret")
    pair.worker.send(2, Chunk(), b"secret")
    assert b"secret" not in await forward(pair.far, pair.near)
    assert [await pair.client.receive() for _ in "12"] == [(n, Chunk(), b"secret") for n in (1, 2)]


async def test_a_large_body_travels_in_records_of_bounded_size(pair):
    body = bytes(range(256)) * 600
    pair.worker.send(1, Chunk(), body)
    assert max([len(await forward(pair.far, pair.near)) for _ in "123"]) == MAX_RECORD_BYTES
    assert await pair.client.receive() == Frame(1, Chunk(), body)


async def test_each_session_has_an_id_of_its_own_that_both_ends_know(pair, stack):
    assert pair.client.id == pair.worker.id != (await Pair().open(stack)).client.id


@pytest.mark.parametrize(
    "impostor",
    [
        {"operator": Wallet(b"\2" * 32)},
        {"provider": PROVIDER + 1},
        {"domains": ChannelDomains(1, DOMAINS.escrow, DOMAINS.router, DOMAINS.payout_code)},
    ],
    ids=["another key", "another provider of the operator", "another chain"],
)
async def test_a_client_sends_nothing_to_anyone_but_the_provider(impostor):
    near, far = End(), End()
    connecting, accepting = connect(near), accept(far, **impostor)
    await forward(near, far)
    await forward(far, near)
    with pytest.raises(ProtocolError, match="not the operator of provider 7"):
        await connecting
    assert near.outbox.empty()
    accepting.cancel()


@pytest.mark.parametrize("swapped", ["the client's", "the worker's", "both"])
async def test_a_relay_that_swaps_a_key_is_noticed(swapped):
    near, far, relay = End(), End(), ClientHandshake().hello
    connecting, accepting = connect(near), accept(far)
    await forward(near, far, lambda hello: hello if swapped == "the worker's" else relay)
    await forward(far, near, lambda r: r if swapped == "the client's" else relay + r[33:])
    with pytest.raises(ProtocolError, match="not the operator"):
        await connecting
    accepting.cancel()


async def test_a_reply_from_an_earlier_handshake_is_rejected(pair):
    near = End()
    near.inbox.put_nowait(pair.reply)
    with pytest.raises(ProtocolError, match="not the operator"):
        await connect(near)


@pytest.mark.parametrize("key", LOW_ORDER, ids=range(len(LOW_ORDER)))
def test_a_key_of_low_order_is_rejected_by_both_ends(key):
    with pytest.raises(ProtocolError, match="client's session key is not a valid one"):
        answer_hello(VERSION + key, OPERATOR.sign)
    with pytest.raises(ProtocolError, match="worker's session key is not a valid one"):
        ClientHandshake().finish(VERSION + key + bytes(24 + 65))


@pytest.mark.parametrize("hello", [b"", b"\2" + b"k" * 32, b"\1" + b"k" * 31, b"\1" + b"k" * 33])
def test_a_hello_of_another_version_or_length_is_rejected(hello):
    with pytest.raises(ProtocolError, match="does not speak version 1"):
        answer_hello(hello, OPERATOR.sign)


async def test_a_handshake_that_stalls_ends_as_a_lost_connection(monkeypatch):
    monkeypatch.setattr(sessions, "HANDSHAKE_SECS", 0)
    for shake_hands in (connect, accept):
        with pytest.raises(Disconnected, match="handshake took more than"):
            await shake_hands(End())


@pytest.mark.parametrize(
    "tampered",
    [
        lambda first, second, third: second[:-1] + bytes([second[-1] ^ 1]),
        lambda first, second, third: second[:-1],
        lambda first, second, third: second + third,
        lambda first, second, third: b"",
        lambda first, second, third: third,
        lambda first, second, third: first,
    ],
    ids=["changed", "cut short", "joined", "empty", "dropped or reordered", "replayed"],
)
async def test_a_record_that_was_tampered_with_is_noticed(pair, tampered):
    records = [await pair.record(n) for n in (1, 2, 3)]
    pair.near.inbox.put_nowait(records[0])
    pair.near.inbox.put_nowait(tampered(*records))
    assert (await pair.client.receive()).call_id == 1
    with pytest.raises(ProtocolError, match="changed, dropped, reordered or replayed"):
        await pair.client.receive()


async def test_a_record_is_good_for_one_direction_of_one_session(pair, stack):
    other, record = await Pair().open(stack), await pair.record(1)
    for end, session in ((pair.far, pair.worker), (other.near, other.client)):
        end.inbox.put_nowait(record)
        with pytest.raises(ProtocolError, match="changed, dropped"):
            await session.receive()


async def test_a_frame_that_the_relay_cuts_short_is_never_delivered(pair):
    pair.near.inbox.put_nowait(await pair.record(1, bytes(MAX_RECORD_BYTES)))
    await pair.near.close()
    with pytest.raises(Disconnected):
        await pair.client.receive()


async def test_a_worker_accepts_no_body_until_it_allows_one(pair):
    assert pair.client.parser.max_body_bytes == MAX_BODY_BYTES
    pair.client.send(1, Credit(size=1))
    pair.client.send(2, Cancel(), b"x")
    await forward(pair.near, pair.far)
    assert (await pair.worker.receive()).call_id == 1
    with pytest.raises(ProtocolError, match="the limit is 0"):
        await pair.worker.receive()


async def read_until(waiting, end):
    """Read what `end` sends until `waiting` is done, and return the number of records."""
    records = 0
    while not waiting.done():
        await end.outbox.get()
        records += 1
    return records


async def test_a_sender_waits_for_a_slow_reader(pair):
    pair.worker.send(1, Chunk(), bytes(2**20))
    assert 11 <= await read_until(asyncio.create_task(pair.worker.drain()), pair.far) <= 15


async def test_a_worker_reads_no_request_while_its_replies_pile_up(pair):
    pair.worker.send(1, Chunk(), bytes(MAX_UNREAD_BYTES + 2**20))
    pair.client.send(2, Cancel())
    await forward(pair.near, pair.far)
    receiving = asyncio.create_task(pair.worker.receive())
    assert await read_until(receiving, pair.far) >= 15
    assert receiving.result().call_id == 2


async def test_a_client_reads_replies_while_its_requests_pile_up(pair):
    pair.client.send(1, Cancel(), bytes(2 * MAX_UNREAD_BYTES))
    pair.near.inbox.put_nowait(await pair.record(2))
    assert (await pair.client.receive()).call_id == 2


async def test_closing_releases_those_who_wait_and_drops_later_frames(pair):
    pair.worker.send(1, Chunk(), bytes(2**20))
    draining = asyncio.create_task(pair.worker.drain())
    await eventually(pair.far.outbox.full)
    await pair.worker.close()
    assert not pair.worker.is_open
    await draining
    pair.worker.send(2, Chunk(), bytes(2**20))
    await pair.worker.drain(below=1)
    with pytest.raises(Disconnected):
        await pair.worker.receive()


async def test_a_write_that_fails_closes_the_session(pair):
    async def fail(data):
        raise Disconnected("The connection was closed.")

    pair.far.send = fail
    pair.worker.send(1, Chunk())
    await pair.worker.drain(below=1)
    assert not pair.worker.is_open
