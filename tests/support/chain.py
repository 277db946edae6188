"""What the `chain` fixture gives a test: the deployed development chain and its controls."""

import asyncio
import contextlib
import secrets
import time

from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.settings import ChainSettings
from piecework.chain.tx.policy import GWEI
from piecework.chain.tx.sender import Sender
from piecework.keys.wallet import Wallet
from piecework.ops.deploy.steps import transact
from tests.support.waiting import eventually

__all__ = ["Chain", "eventually", "isolated"]

BLOCK_GAS_LIMIT = 30_000_000
# A transaction that is priced out of the next block stays in the pool, and is not being mined.
_LONGEST_MINING_SECS = 3


class Chain:
    def __init__(self, deployment, rpc):
        self.deployment = deployment
        self.rpc = rpc
        self.contracts = Contracts(rpc, deployment)

    def wallet(self, role):
        return Wallet(self.deployment.accounts[role].key)

    async def new_wallet(self, tokens=0, coin=False):
        """A wallet with `tokens` atomic units of the token, and with native coin if asked."""
        wallet = Wallet(secrets.token_bytes(32))
        if coin:
            await self.set_coin(wallet.address, 100 * 10**18)
        if tokens:
            await self.curate(self.contracts.usdc.call("mint", wallet.address, tokens))
        return wallet

    async def set_coin(self, address, wei):
        await self.rpc.call("anvil_setBalance", address, hex(wei))

    async def send(self, wallet, call):
        """The receipt of `call`, which must succeed. Raises Reverted."""
        async with Sender.one_shot(
            self.rpc, wallet, self.deployment.chain_id, ChainSettings.from_environment().policy()
        ) as sender:
            return await transact(sender, call)

    async def curate(self, call):
        """Send as curation, which is also the token's admin."""
        return await self.send(self.wallet("curation"), call)

    async def now(self):
        """The time of the next block."""
        return await next_block_time(self.rpc)

    async def advance(self, seconds, *, mine=True):
        await self.rpc.call("evm_increaseTime", seconds)
        if mine:
            await self.mine()

    async def at_rest(self):
        """Wait for the block that anvil is mining by itself, if there is one.

        Its state shows first, then its header, logs and receipts, and last its transactions leave
        the pool. A revert in between would leave a part of it behind.
        """
        give_up_at = time.monotonic() + _LONGEST_MINING_SECS
        while (await self.rpc.call("txpool_status"))["pending"] != "0x0":
            if time.monotonic() > give_up_at or not await self.rpc.call("anvil_getAutomine"):
                return
            await asyncio.sleep(0.002)

    async def mine(self, blocks=1):
        await self.at_rest()
        await self.rpc.call("anvil_mine", hex(blocks))

    async def set_base_fee(self, wei):
        """Mines a block with this base fee."""
        await self.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(wei))
        await self.mine()

    async def automine(self, on):
        await self.at_rest()
        await self.rpc.call("evm_setAutomine", on)

    async def head(self):
        return int(await self.rpc.call("eth_blockNumber"), 16)

    async def snapshot(self):
        await self.at_rest()
        return await self.rpc.call("evm_snapshot")

    async def revert(self, snapshot):
        await self.at_rest()
        assert await self.rpc.call("evm_revert", snapshot)


@contextlib.asynccontextmanager
async def isolated(deployment):
    """The chain as it was deployed, on the wall's time. Whatever the block does is undone."""
    async with Rpc(deployment.rpc_url) as rpc:
        chain = Chain(deployment.model_copy(deep=True), rpc)
        snapshot = await chain.snapshot()
        await rpc.call("evm_setTime", int(time.time()))
        try:
            yield chain
        finally:
            await chain.at_rest()
            await rpc.call("evm_setIntervalMining", 0)
            await rpc.call("anvil_dropAllTransactions")
            await chain.revert(snapshot)
            await rpc.call("anvil_removeBlockTimestampInterval")
            await rpc.call("evm_setBlockGasLimit", hex(BLOCK_GAS_LIMIT))
            await rpc.call("anvil_setNextBlockBaseFeePerGas", hex(GWEI))
            await chain.automine(True)
