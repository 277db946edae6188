"""The curation role's calls to the registries, for `piecework admin`. It needs no node."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

from piecework.chain.abi.calls import Call
from piecework.chain.deployment import Deployment, find_deployment
from piecework.chain.errors import Reverted
from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.reader import RegistryReader
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.chain.rpc.simulation import simulate
from piecework.chain.settings import ChainSettings
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.sender import Sender
from piecework.client.automations.safe_batch import batch_file
from piecework.keys.development import reject_development_address
from piecework.keys.keystore import find_wallet
from piecework.ops.deploy.steps import transact
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.ids import ZERO_ADDRESS, parse_address

Progress = Callable[[str], AbstractContextManager[object]]

_REVERT_MESSAGES = {
    "NotCuration": "{wallet} is not curation. Give curation's key in PIECEWORK_KEYSTORE or "
    "PIECEWORK_KEY, or for a multisig give --from ADDRESS --unsigned",
    "NotPendingCuration": "Curation has not been offered to {wallet}",
    "UnknownProviderId": "No provider has that id. `piecework admin show` lists them",
    "UnknownModel": "No model has that id. `piecework admin show` lists them",
    "DuplicateOperator": "That address already operates a provider. Use another key",
    "InvalidFees": (
        "No minimum may be above its maximum, each low must be under its high, no amount may be "
        "over 100 tokens, the eviction reward must fit in --maintenance-min, the least reward "
        "must not be zero, and --max-duration is from 731d to 3660d"
    ),
}
_PROVIDER_VIEWS = {
    "operator": "operatorOf",
    "listed": "isListed",
    "reputation": "reputationOf",
    "capacity": "effectiveCap",
}


class Curator:
    def __init__(self, rpc: Rpc, deployment: Deployment, progress: Progress) -> None:
        self.rpc = rpc
        self.deployment = deployment
        self.contracts = Contracts(rpc, deployment)
        self.jobs = self.contracts.job_registry
        self.providers = self.contracts.provider_registry
        has_automations = deployment.contracts.automation_registry is not None
        self.automations = self.contracts.automation_registry if has_automations else None
        self.receipts: list[TxReceipt] = []
        self._progress = progress
        self._sender: Sender | None = None
        self._multisig: str | None = None
        self._unsigned: dict[str, Call] = {}

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, *, signing: bool, multisig: str | None = None, progress: Progress = nullcontext
    ) -> AsyncIterator["Curator"]:
        """Open the deployment. For a `multisig`, calls are only simulated: see `safe_batch`."""
        deployment = find_deployment()
        wallet = find_wallet(deployment, "curation") if signing and not multisig else None
        async with Rpc.of(deployment) as rpc:
            curator = cls(rpc, deployment, progress)
            await curator.contracts.verify()
            curator._multisig = multisig and curator.wallet_address(multisig)
            if wallet is None:
                yield curator
                return
            policy = ChainSettings.from_environment().policy()
            async with Sender.one_shot(rpc, wallet, deployment.chain_id, policy) as curator._sender:
                yield curator

    @property
    def address(self) -> str:
        if self._multisig:
            return self._multisig
        assert self._sender is not None
        return self._sender.address

    async def send(self, registry: Contract, function: str, *args: object) -> dict[str, Any]:
        """Make the call, and return the arguments of the first event that it logs."""
        name, call = f"{registry.name}.{function}", registry.call(function, *args)
        try:
            if self._sender is None:
                await simulate(self.rpc, call, self.address)
                self._unsigned[name] = call
                return {}
            with self._progress(f"Sending {name}"):
                receipt = await transact(self._sender, call)
        except Reverted as revert:
            if revert.name not in _REVERT_MESSAGES:
                raise
            message = await self._explain(registry, revert.name)
            raise PieceworkError(f"{message} ({revert.name}).") from None
        self.receipts.append(receipt)
        events = filter(None, map(self.contracts.decode, receipt.logs))
        return next((event.args for event in events), {})

    async def _explain(self, registry: Contract, error: str) -> str:
        wallet = self.address
        if error == "NotCuration" and await registry.read("pendingCuration") == wallet:
            return f"{wallet} is not curation yet. Run `piecework admin curation accept` first"
        if error == "NotPendingCuration" and await registry.read("curation") == wallet:
            return f"{wallet} is curation already"
        return _REVERT_MESSAGES[error].format(wallet=wallet)

    def safe_batch(self) -> dict[str, Any]:
        """Return the simulated calls as a file for Safe's Transaction Builder."""
        return batch_file(
            list(self._unsigned.values()),
            safe=self.address,
            chain_id=self.deployment.chain_id,
            name=f"piecework: {', '.join(self._unsigned)}",
            created_at=int(time.time()),
        )

    async def send_to_each(self, role: str, function: str, *args: object) -> None:
        """Call each registry where we hold `role`, so that a half-done hand-over can be resumed."""
        registries = [*filter(None, (self.jobs, self.providers, self.automations))]
        held = [each for each in registries if await each.read(role) == self.address]
        # With none, the contract's own revert says why.
        for registry in held or registries:
            await self.send(registry, function, *args)

    def wallet_address(self, text: str) -> str:
        """Parse an address that can safely be given money or authority."""
        address = parse_address(text)
        if address == ZERO_ADDRESS or address in dict(self.deployment.contracts).values():
            raise InvalidInput(f"Nobody can act for {address}. Name a wallet.")
        reject_development_address(address, self.deployment.chain_id, self.deployment)
        return address

    async def model_names(self) -> dict[int, str]:
        return await RegistryReader(self.rpc, self.deployment, None).model_names()

    async def overview(self) -> dict[str, Any]:
        names = await self.model_names()
        model_ids = range(1, await self.providers.read("nextModelId"))
        provider_ids = range(1, await self.providers.read("nextProviderId"))
        enabled = await asyncio.gather(*(self.providers.read("modelEnabled", n) for n in model_ids))
        return {
            "job_registry": await self._curation_of(self.jobs),
            "provider_registry": await self._curation_of(self.providers),
            "automation_registry": self.automations and await self._curation_of(self.automations),
            "automation_treasury": self.automations and await self.automations.read("treasury"),
            "takes_claims": await self.providers.read("isJobRegistry", self.jobs.address),
            "treasury": await self.jobs.read("treasury"),
            "fee_bps": await self.jobs.read("feeBps"),
            "gas_fee": await self.jobs.read("gasFee"),
            "decimals": await self.contracts.usdc.read("decimals"),
            "models": [
                {"model_id": n, "name": names.get(n), "enabled": on}
                for n, on in zip(model_ids, enabled, strict=True)
            ],
            "providers": await asyncio.gather(*map(self._provider, provider_ids)),
        }

    async def _curation_of(self, registry: Contract) -> dict[str, str | None]:
        pending = await registry.read("pendingCuration")
        return {
            "address": registry.address,
            "curation": await registry.read("curation"),
            "offered_to": None if pending == ZERO_ADDRESS else pending,
        }

    async def _provider(self, provider_id: int) -> dict[str, Any]:
        views = {k: await self.providers.read(v, provider_id) for k, v in _PROVIDER_VIEWS.items()}
        active_jobs = await self.jobs.read("activeJobs", provider_id)
        return {"provider_id": provider_id, **views, "active_jobs": active_jobs}
