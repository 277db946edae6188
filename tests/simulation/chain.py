"""A run's chain: anvil under a public chain's id, with a mempool, and a block every two seconds."""

import asyncio
import contextlib
import gzip
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from eth_account import Account

from piecework.chain.abi.calls import Call
from piecework.chain.deployment import Deployment
from piecework.chain.errors import RpcError
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.policy import DEFAULT_POLICY, GWEI
from piecework.chain.tx.sender import Sender
from piecework.devnet.anvil import anvil_process
from piecework.devnet.binary import find_anvil
from piecework.keys.wallet import Wallet
from piecework.ops.deploy.companions import deploy_companions
from piecework.ops.deploy.steps import deploy_dev_token, deploy_registries, transact
from piecework.protocol.ids import ZERO_ADDRESS, from_hex, to_hex
from tests.simulation.workload import MODEL, SHORT_SLA

CHAIN_ID = 424_242
BLOCK_SECS = 2
CONFIRMATIONS = 5
FINAL_DEPTH = 10
COIN = 1_000 * 10**18
TOKENS = 1_000 * 10**6
PREPAID = 100 * 10**6

RELAYERS = ("relayer-1", "relayer-2", "relayer-3")
KEEPERS = ("keeper-1", "keeper-2")
WORKERS = ("worker-1", "worker-2")
CUSTOMERS = ("client-1", "client-2")
PAYERS = (*CUSTOMERS, "batch")
PROVIDERS = (*WORKERS, "deserter")
_WITH_COIN = ("curation", "owner", "deserter", "fresh", *RELAYERS, *KEEPERS, *PAYERS)


@dataclass(frozen=True)
class Genesis:
    """The deployed chain that every run starts from."""

    state: Path
    deployment: Deployment
    wallets: dict


class UndoneLog(NamedTuple):
    log: dict
    confirmations: int
    """How many it had when a reorg removed it."""
    signed: frozenset
    """The hashes of the transactions that were in the removed blocks or the pool."""


@contextlib.asynccontextmanager
async def _anvil(*arguments):
    command = [str(await asyncio.to_thread(find_anvil)), "--host", "127.0.0.1", "--port", "0"]
    command += ["--no-cors", "--color", "never", "--accounts", "0", "--threads", "1"]
    command += ["--chain-id", str(CHAIN_ID), "--slots-in-an-epoch", str(FINAL_DEPTH // 2)]
    command += ["--prune-history", "64", *arguments]
    async with anvil_process(command, [], None, None) as (url, pid), Rpc(url, timeout=120) as rpc:
        await rpc.call("anvil_setLoggingEnabled", False)
        yield url, pid, rpc


async def make_genesis(folder):
    names = (*_WITH_COIN, *WORKERS, "treasury")
    wallets = {name: Wallet(secrets.token_bytes(32)) for name in names}
    async with _anvil() as (url, _, rpc):
        for name in _WITH_COIN:
            await rpc.call("anvil_setBalance", wallets[name].address, hex(COIN))

        async def send(name, *calls):
            async with Sender.one_shot(rpc, wallets[name], CHAIN_ID, DEFAULT_POLICY) as sender:
                for call in calls:
                    await transact(sender, call)

        async with Sender.one_shot(rpc, wallets["curation"], CHAIN_ID, DEFAULT_POLICY) as curation:
            token = await deploy_dev_token(curation)
            treasury = wallets["treasury"].address
            addresses = await deploy_registries(curation, token, curation.address, treasury)
            addresses = await deploy_companions(curation, addresses)
        deployment = Deployment(rpc_url=url, node_url="", chain_id=CHAIN_ID, contracts=addresses)
        contracts = Contracts(rpc, deployment)
        jobs, providers, usdc = contracts.job_registry, contracts.provider_registry, contracts.usdc
        await send(
            "curation",
            providers.call("registerModel", MODEL),
            jobs.call("setSlaAllowed", SHORT_SLA, True),
            *(providers.call("register", wallets[n].address, 100, True, 1000) for n in PROVIDERS),
            *(usdc.call("mint", wallets[name].address, TOKENS) for name in (*PAYERS, "owner")),
        )
        await send("owner", usdc.call("approve", addresses.automation_registry, TOKENS))
        for name in PAYERS:
            approval = usdc.call("approve", jobs.address, PREPAID)
            await send(name, approval, jobs.call("deposit", PREPAID))
        state = folder / "genesis.json"
        state.write_bytes(gzip.decompress(from_hex(await rpc.call("anvil_dumpState"))))
    return Genesis(state, deployment, wallets)


@contextlib.asynccontextmanager
async def start_chain(genesis, clock):
    async with _anvil("--no-mining", "--load-state", str(genesis.state)) as (url, pid, rpc):
        chain = Chain(url, pid, rpc, genesis, clock)
        await chain.begin()
        yield chain


class Chain:
    def __init__(self, url, pid, rpc, genesis, clock):
        self.url = url
        self.pid = pid
        self.rpc = rpc
        self.contracts = Contracts(rpc, genesis.deployment)
        self.head = self.time = 0
        self.undone = []
        self.halted = False
        self.base_fee = None
        """If set, what every block asks."""
        self.whole = asyncio.Event()
        """Clear during a reorg, whose steps nobody may see."""
        self.answers = {}
        """A place for answers that hold until the next block."""
        self._clock = clock
        self._changing = asyncio.Lock()
        self._blocks = {}
        self._nonces = {}
        self._own = []
        self._coin = {}

    async def begin(self):
        latest = await self.rpc.call("eth_getBlockByNumber", "latest", False)
        self.head, self.time = int(latest["number"], 16), int(latest["timestamp"], 16)
        self._clock.skip(max(0, self.time - self._clock.now()))
        # An endpoint that lags needs earlier states to answer from, and a loaded chain has none.
        await self.hurry(8)
        self.whole.set()

    async def produce(self):
        while True:
            await self._clock.until(self._is_due, float("inf"))
            async with self._changing:
                if self._is_due():
                    await self._mine(int(self._clock.now()))

    def _is_due(self):
        return not self.halted and self._clock.now() >= self.time + BLOCK_SECS

    async def hurry(self, blocks):
        async with self._changing:
            for _ in range(blocks):
                self._clock.skip(1)
                await self._mine(max(self.time + 1, int(self._clock.now())))

    async def _mine(self, timestamp):
        call = self.rpc.call
        before = await call("evm_snapshot")
        if self.base_fee is not None:
            await call("anvil_setNextBlockBaseFeePerGas", hex(self.base_fee))
        self.answers = {}
        await call("evm_mine", timestamp)
        self.answers = {}
        await call("evm_setNextBlockTimestamp", timestamp + BLOCK_SECS)
        self.head, self.time = self.head + 1, timestamp
        self._blocks[self.head] = (before, timestamp)

    async def reorg(self, depth, survives):
        """Replace the last blocks with one more. Returns how many transactions were undone.

        Those of senders for whom `survives` holds are mined again in the new head.
        """
        call = self.rpc.call
        async with self._changing:
            self.whole.clear()
            numbers = range(max(self.head + 1 - depth, min(self._blocks)), self.head + 1)
            blocks = [await call("eth_getBlockByNumber", hex(n), True) for n in numbers]
            undone = [sent for block in blocks for sent in block["transactions"]]
            known = undone + await self.pool()
            signed = frozenset(sent["hash"] for sent in known)
            span = {"fromBlock": hex(numbers[0]), "toBlock": hex(self.head)}
            for log in await call("eth_getLogs", span):
                confirmations = self.head + 1 - int(log["blockNumber"], 16)
                self.undone.append(UndoneLog(log, confirmations, signed))
            kept = [sent for sent in known if survives(sent["from"])]
            raws = [await call("eth_getRawTransactionByHash", sent["hash"]) for sent in kept]
            await call("anvil_dropAllTransactions")
            assert await call("evm_revert", self._blocks[numbers[0]][0])
            self.head = numbers[0] - 1
            for address, wei in self._coin.items():
                await call("anvil_setBalance", address, hex(wei))
            # Another miner, or an empty block would get its old hash again.
            await call("anvil_setCoinbase", to_hex(secrets.token_bytes(20)))
            for number in numbers:
                await self._mine(self._blocks[number][1])
            await self._offer([*self._own, *raws])
            await self._mine(max(self.time + 1, int(self._clock.now())))
            self.whole.set()
        return len(undone)

    async def set_coin(self, address, wei):
        """No reorg undoes it."""
        async with self._changing:
            self._coin[address] = wei
            await self.rpc.call("anvil_setBalance", address, hex(wei))

    async def pool(self):
        content = await self.rpc.call("txpool_content")
        by_sender = [*content["pending"].values(), *content["queued"].values()]
        return [sent for by_nonce in by_sender for sent in by_nonce.values()]

    async def wipe_pool(self):
        """Returns how many of the product's transactions were lost."""
        async with self._changing:
            lost = [sent for sent in await self.pool() if sent["from"] not in self._nonces]
            await self.rpc.call("anvil_dropAllTransactions")
            await self._offer(self._own)
        return len(lost)

    async def steal_nonce(self, tx_hash, wallets):
        """Outbid a waiting transaction with its own key. Returns whether that was in time."""
        async with self._changing:
            sent = await self.rpc.call("eth_getTransactionByHash", tx_hash)
            if sent is None or sent["blockNumber"] is not None:
                return False
            (wallet,) = (wallet for wallet in wallets if wallet.address == sent["from"])
            fee = 3 * int(sent["maxFeePerGas"], 16)
            theft = _signed(wallet, int(sent["nonce"], 16), Call(ZERO_ADDRESS, b""), fee, fee)
            return await self._offer([theft]) == 1

    async def send(self, wallet, call):
        """For users who go straight to the chain. No fault loses their transactions."""
        async with self._changing:
            if wallet.address not in self._nonces:
                count = await self.rpc.call("eth_getTransactionCount", wallet.address, "latest")
                self._nonces[wallet.address] = int(count, 16)
            self._own.append(_signed(wallet, self._nonces[wallet.address], call, 900 * GWEI, GWEI))
            self._nonces[wallet.address] += 1
            await self._offer(self._own[-1:])

    async def _offer(self, raws):
        taken = 0
        for raw in raws:
            with contextlib.suppress(RpcError):
                await self.rpc.call("eth_sendRawTransaction", raw)
                taken += 1
        return taken


def _signed(wallet, nonce, call, max_fee, tip):
    fields = {"chainId": CHAIN_ID, "nonce": nonce, "to": from_hex(call.to), "data": call.data}
    fields |= {"gas": 2_000_000, "maxFeePerGas": max_fee, "maxPriorityFeePerGas": tip}
    return to_hex(Account.sign_transaction(fields, wallet.secret).raw_transaction)
