"""An operator's machine, and a chain that is not the development one."""

import json
import secrets

from piecework.chain.deployment import Deployment
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.chain.tx.sender import Sender
from piecework.chain.tx.transactions import nonce_of
from piecework.keys.wallet import Wallet
from piecework.ops.deploy.steps import transact
from tests.cli.invoke import Cli

CHAIN_ID = 8453


def new_wallet():
    return Wallet(secrets.token_bytes(32))


def flags(**options):
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in options.items())
    return [word for pair in pairs for word in pair]


def said(report, status):
    """The messages of that status, each after the name of its check."""
    return [f"{c['check']}: {c['message']}" for c in report["checks"] if c["status"] == status]


class Site:
    def __init__(self, chain, folder, monkeypatch, capsys):
        self.chain = chain
        self.folder = folder / "site"
        self.file = self.folder / "deployment.json"
        self.token = chain.contracts.usdc.address
        self.cli = Cli(chain.deployment, folder, monkeypatch, capsys)
        self.setenv = monkeypatch.setenv

    async def open(self):
        self.deployer, self.curation, self.treasury = [
            await self.chain.new_wallet(coin=True) for _ in range(3)
        ]
        await self.chain.mine()
        self.cli.use_key(self.deployer)
        self.setenv("PIECEWORK_RPC_URL", self.chain.deployment.rpc_url)

    def command(self, **changes):
        usual = {"dir": self.folder, "chain_id": CHAIN_ID, "token": self.token}
        roles = {"curation": self.curation.address, "treasury": self.treasury.address}
        return ["deploy", *flags(**usual | roles | changes)]

    async def deploy(self, **changes):
        await self.cli.json(*self.command(**changes))
        self.setenv("PIECEWORK_DEPLOYMENT", str(self.file))
        return Deployment.load(self.file)

    async def error(self, **changes):
        """Why `deploy` stops, having spent nothing."""
        before = await self.sent()
        outcome = await self.cli(*self.command(**changes))
        assert (outcome.status, await self.sent()) == (1, before), outcome
        return outcome.err

    async def doctor(self, *options):
        outcome = await self.cli("doctor", *options, "--json")
        report = json.loads(outcome.out)
        assert outcome.status == bool(said(report, "fault")), outcome
        return report

    async def sent(self):
        return await nonce_of(self.chain.rpc, self.deployer.address)

    async def send(self, wallet, call):
        async with Sender.one_shot(self.chain.rpc, wallet, CHAIN_ID, DEFAULT_POLICY) as sender:
            return await transact(sender, call)
