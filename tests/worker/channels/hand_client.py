"""A channel's client that speaks the protocol by hand, so that a test can break any rule of it."""

import asyncio
import itertools
import json
import secrets
from collections import defaultdict
from contextlib import suppress

from piecework.channels.session import Disconnected, Session
from piecework.channels.sockets import dial
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.messages import Attach, Call, Chunk, Close, Voucher
from piecework.protocol.channels.signing import ChannelConfig, deposit_nonce
from piecework.protocol.ids import to_hex
from piecework.protocol.signing import Domains

FEE_BPS, GAS_FEE, DAY = 100, 30_000, 86_400
RATE_IN, RATE_OUT, UNITS_IN, UNITS_OUT = 1_000_000, 2_000_000, 990, 1_000
BODY = json.dumps({"messages": [{"role": "user", "content": "Count to five."}]}).encode()
CEILING = UNITS_IN + 2 * UNITS_OUT
CHARGE = UNITS_IN + 2 * 5
TOTAL = with_fee(CHARGE, FEE_BPS)


class Channel:
    def __init__(self, chain, payer=None, *, provider_id=1, **terms):
        self.chain, self.contracts = chain, chain.contracts.channels
        self.payer, self.provider_id = payer or chain.wallet("client"), provider_id
        self.domains = self.contracts.domains
        payout = self.domains.payout_of(provider_id, FEE_BPS)
        defaults = {
            "payer": self.payer.address,
            "payer_authorizer": self.payer.address,
            "receiver": payout,
            "receiver_authorizer": payout,
            "token": chain.contracts.usdc.address,
            "withdraw_delay": DAY,
            "salt": to_hex(secrets.token_bytes(32)),
        }
        self.config = ChannelConfig(**defaults | terms)
        self.id = self.domains.channel_id(self.config)

    async def deposit(self, amount=1_000_000):
        token, router, salt = (
            self.chain.contracts.usdc,
            self.contracts.router,
            secrets.token_bytes(32),
        )
        name, version = await token.read("name"), await token.read("version")
        domains = Domains(self.domains.chain_id, "", "", "", token.address, name, version)
        until = await self.chain.now() + 600
        payment = (amount + GAS_FEE, until, deposit_nonce(self.id, amount, salt))
        digest = domains.authorization(self.payer.address, router.address, *payment)
        deposit = (self.provider_id, FEE_BPS, self.config.values, amount, GAS_FEE)
        call = router.call(
            "depositWithAuthorization", deposit, until, salt, self.payer.sign(digest)
        )
        await self.send(call)
        return self

    async def send(self, call):
        await self.chain.set_coin(self.payer.address, 10**18)
        await self.chain.send(self.payer, call)

    async def withdraw(self, amount):
        await self.send(self.contracts.escrow.call("initiateWithdraw", self.config.values, amount))

    async def request_close(self):
        await self.send(self.contracts.router.call("requestClose", self.config.values, b""))

    async def state(self):
        return (await self.contracts.read_states([self.id]))[self.id]

    async def has_claimed(self, total):
        return (await self.state()).total_claimed == total

    async def is_refunded(self):
        return (await self.state()).unclaimed == 0

    def voucher(self, ceiling, signer=None):
        signature = (signer or self.payer).sign(self.domains.voucher(self.id, ceiling))
        return Voucher(ceiling=ceiling, signature=signature)


class HandSession:
    @classmethod
    async def open(cls, http, worker, channel):
        socket = await dial(http, worker.sessions_url)
        session = await Session.connect(socket, channel.domains, 1, worker.operator.address)
        return cls(socket, session, channel)

    def __init__(self, socket, session, channel):
        self.socket, self.session, self.channel = socket, session, channel
        self._ids = itertools.count(1)
        self._frames = defaultdict(asyncio.Queue)
        self.reading = asyncio.create_task(self._read())

    async def _read(self):
        with suppress(Disconnected):
            while True:
                frame = await self.session.receive()
                self._frames[frame.call_id].put_nowait(frame)

    async def disconnect(self):
        await self.session.close()
        await self.reading

    def send(self, message, body=b""):
        self.session.send(call_id := next(self._ids), message, body)
        return call_id

    async def next_frame(self, call_id):
        return await asyncio.wait_for(self._frames[call_id].get(), 20)

    async def frames(self, call_id):
        """The rest of a call's frames."""
        frames = [await self.next_frame(call_id)]
        while isinstance(frames[-1].message, Chunk):
            frames.append(await self.next_frame(call_id))
        return frames

    async def outcome(self, call_id):
        return (await self.frames(call_id))[-1].message

    async def attach(self, signer=None):
        channel = self.channel
        digest = channel.domains.attach(channel.id, self.session.id)
        signature = (signer or channel.payer).sign(digest)
        attach = Attach(config=channel.config, fee_bps=FEE_BPS, signature=signature)
        return await self.outcome(self.send(attach))

    def start(self, body=BODY, **terms):
        defaults = {
            "request_id": secrets.token_bytes(32),
            "model": "chat",
            "stream": False,
            "rate_in": RATE_IN,
            "rate_out": RATE_OUT,
            "units_in": UNITS_IN,
            "units_out": UNITS_OUT,
            "voucher": self.channel.voucher(10**9),
        }
        return self.send(Call(**defaults | terms), body)

    async def call(self, body=BODY, **terms):
        return await self.outcome(self.start(body, **terms))

    async def charged(self):
        return (await self.attach()).charged

    async def close_channel(self):
        return await self.outcome(self.send(Close()))
