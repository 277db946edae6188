"""Channels and tunnels that are driven by hand, without the SDK or the worker."""

import secrets

import aiohttp
import pytest

from piecework.protocol.channels.signing import ChannelConfig, collector_nonce, deposit_nonce
from piecework.protocol.ids import to_hex
from piecework.protocol.wire import channels as ops
from tests.support.node import HOUR, Actor, ok

DEPOSIT, GAS_FEE, FEE_BPS = 1_000_000, 30_000, 100


class ScriptedChannel:
    """A channel to provider 1, with both sides' keys."""

    def __init__(self, node, payer=None, receiver=None, operator=None):
        chain = node.chain
        self.node, self.contracts = node, chain.contracts.channels
        self.domains = self.contracts.domains
        self.client = Actor(node, payer or chain.wallet("client"))
        self.provider = Actor(node, operator or chain.wallet("provider"))
        receiver = receiver or self.domains.payout_of(1, FEE_BPS)
        self.config = ChannelConfig(
            payer=self.client.address,
            payer_authorizer=self.client.address,
            receiver=receiver,
            receiver_authorizer=receiver,
            token=chain.contracts.usdc.address,
            withdraw_delay=HOUR,
            salt=to_hex(secrets.token_bytes(32)),
        )
        self.id = self.domains.channel_id(self.config)

    async def open(self, amount=DEPOSIT):
        ok(await self.client.send(await self.deposit_op(amount)))
        return self

    async def indexed(self):
        return ops.OneChannel.from_wire(await self.node.get(f"/v1/channels/{self.id}"), 6)

    async def as_payer(self, contract, function, *args):
        """Send a transaction with the payer's own gas."""
        await self.node.chain.send(self.client.wallet, contract.call(function, *args))

    async def deposit_op(self, amount=DEPOSIT):
        until, salt = await self.node.chain.now() + HOUR, secrets.token_bytes(32)
        nonce = deposit_nonce(self.id, amount, salt)
        signature = self._authorize(self.domains.router, amount + GAS_FEE, until, nonce)
        return ops.ChannelDepositOp(
            **self._funding(amount), valid_before=until, salt=salt, signature=signature
        )

    async def collector_data(self, amount):
        until, salt = await self.node.chain.now() + HOUR, secrets.token_bytes(32)
        nonce = collector_nonce(self.id, salt)
        signature = self._authorize(self.contracts.collector.address, amount, until, nonce)
        words = (0, until, int.from_bytes(salt), 128, 65)
        return b"".join(word.to_bytes(32) for word in words) + signature + bytes(31)

    async def deposit_in_escrow(self, amount):
        """Fund it as any x402 client may, around the router and the node."""
        args = (self.config.values, amount, self.contracts.collector.address)
        call = self.contracts.escrow.call("deposit", *args, await self.collector_data(amount))
        await self.node.chain.curate(call)

    async def sponsored_op(self, amount=DEPOSIT):
        data = await self.collector_data(amount) if amount else b""
        digest = self.domains.sponsor_deposit(self.id, amount, GAS_FEE, data)
        return ops.ChannelSponsoredDepositOp(
            **self._funding(amount),
            collector_data=data,
            signature=self.provider.wallet.sign(digest),
        )

    def row(self, total):
        voucher = self.client.wallet.sign(self.domains.voucher(self.id, total))
        return ops.ClaimRow(config=self.config, ceiling=total, signature=voucher, total=total)

    def claim_op(self, total, *others):
        rows = [self.row(total), *others]
        entries = [(self.domains.channel_id(r.config), r.ceiling, r.total) for r in rows]
        signature = self.provider.wallet.sign(self.domains.claim_batch(entries))
        return ops.ChannelClaimOp(rows=rows, signature=signature)

    def refund_op(self, amount, total=0, nonce=0):
        signature = self.provider.wallet.sign(self.domains.refund(self.id, nonce, amount))
        claim = self.claim_op(total) if total else None
        return ops.ChannelRefundOp(
            config=self.config, amount=amount, nonce=nonce, signature=signature, claim=claim
        )

    def request_close_op(self):
        signature = self.client.wallet.sign(self.domains.close_channel(self.id))
        return ops.ChannelRequestCloseOp(config=self.config, signature=signature)

    def _funding(self, amount):
        terms = {"provider_id": 1, "fee_bps": FEE_BPS, "config": self.config}
        return terms | {"amount": amount, "gas_fee": GAS_FEE}

    def _authorize(self, payee, *payment):
        digest = self.node.domains.authorization(self.client.address, payee, *payment)
        return self.client.wallet.sign(digest)


@pytest.fixture
async def channel(node):
    return await ScriptedChannel(node).open()


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def connect_worker(http, node, role="provider"):
    """Return a control socket."""
    login = await Actor(node, node.chain.wallet(role)).login_request("client")
    token = ok(await node.http.post("/auth/session", json=login))["token"]
    headers = {"authorization": f"Bearer {token}"}
    return await http.ws_connect(f"{node.url}/v1/tunnel", headers=headers)
