"""A sender behind the faulty proxy, and a call whose every execution can be counted."""

import asyncio
import contextlib
import secrets
from dataclasses import replace

from eth_account import Account

from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.journal import MemoryJournal
from piecework.chain.tx.policy import GWEI, Policy
from piecework.chain.tx.sender import Sender
from piecework.protocol.ids import to_hex
from tests.support.waiting import eventually

BRISK = Policy(poll_interval=0.02, resend_after=0.05)
BROADCAST = "eth_sendRawTransaction"
RECEIPT = "eth_getTransactionReceipt"


class Sending:
    def __init__(self, chain, proxy):
        self.chain = chain
        self.proxy = proxy
        self.wallet = chain.wallet("curation")
        self.journal = MemoryJournal()
        self._payee = to_hex(secrets.token_bytes(20))

    @contextlib.asynccontextmanager
    async def sender(self, url=None, **policy):
        """Leaving the block is a crash: the next sender has the journal and nothing else."""
        chain_id = self.chain.deployment.chain_id
        async with (
            Rpc(url or self.proxy.url) as rpc,
            Sender(rpc, self.wallet, chain_id, self.journal, replace(BRISK, **policy)) as sender,
        ):
            yield sender

    def mint(self, amount=1):
        return self.chain.contracts.usdc.call("mint", self._payee, amount)

    async def minted(self):
        return await self.chain.contracts.usdc.read("balanceOf", self._payee)

    async def start(self, sender, key, amount=1):
        """A send that is recorded and still going."""
        task = asyncio.create_task(sender.send(self.mint(amount), key))
        await eventually(lambda: sender.knows(key))
        return task

    async def nonce(self):
        count = await self.chain.rpc.call("eth_getTransactionCount", self.wallet.address, "latest")
        return int(count, 16)

    async def transaction(self, tx_hash):
        return await self.chain.rpc.call("eth_getTransactionByHash", tx_hash)

    async def pooled(self, count):
        async def has_that_many():
            return int((await self.chain.rpc.call("txpool_status"))["pending"], 16) == count

        await eventually(has_that_many)

    async def use_nonce_elsewhere(self, nonce):
        """What another program with the same key would do."""
        fields = {"chainId": self.chain.deployment.chain_id, "nonce": nonce, "gas": 21_000}
        fees = {"maxFeePerGas": 100 * GWEI, "maxPriorityFeePerGas": 50 * GWEI}
        signed = Account.sign_transaction({**fields, **fees, "to": bytes(20)}, self.wallet.secret)
        await self.chain.rpc.call(BROADCAST, to_hex(bytes(signed.raw_transaction)))

    async def more_requests(self, method, count):
        """Let the sender go round until it has asked `method` that many more times."""
        target = self.proxy.count(method) + count
        await eventually(lambda: self.proxy.count(method) >= target)
