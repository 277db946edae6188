"""Builds the parts of an automations client from its options. A key is sought only when needed."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from piecework.automation.inspection import Inspector
from piecework.chain.deployment import find_deployment
from piecework.chain.rpc.client import Rpc
from piecework.chain.settings import ChainSettings
from piecework.chain.tx.policy import Policy
from piecework.client.automations.apply.applier import Applier
from piecework.client.automations.compute_tasks import TaskClient
from piecework.client.automations.health_checker import HealthChecker
from piecework.client.automations.options import AutomationsOptions
from piecework.client.automations.plan_sender import PlanSender
from piecework.client.automations.planner import AutomationPlanner
from piecework.client.automations.registry import AutomationRegistry
from piecework.client.settings import DEFAULT_PATIENCE, DeploymentSource
from piecework.keys.keystore import NoWallet, find_wallet
from piecework.keys.wallet import Wallet
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import parse_address

log = logging.getLogger(__name__)


class ClientParts:
    def __init__(self, deployment: DeploymentSource, options: AutomationsOptions) -> None:
        found = find_deployment(deployment)
        self._options = options
        self._owner = None if (owner := options.get("owner")) is None else parse_address(owner)
        self.patience = options.get("patience", DEFAULT_PATIENCE)
        self.report = options.get("report", _log)
        self.registry = AutomationRegistry(Rpc.of(found), found)
        self._task_clients: dict[str, TaskClient] = {}
        self.allowed_hosts = options.get("allow_hosts", ())

    async def close(self) -> None:
        for tasks in self._task_clients.values():
            await tasks.close()
        await self.registry.rpc.aclose()

    @property
    def owner(self) -> str:
        return self._owner or self.wallet.address

    async def connected(self) -> AutomationRegistry:
        await self.registry.verify()
        return self.registry

    @cached_property
    def health_checker(self) -> HealthChecker:
        hosts, price = self.allowed_hosts, self._options.get("coin_price")
        return HealthChecker(self.registry, self.policy, hosts, price)

    @cached_property
    def wallet(self) -> Wallet:
        key = self._options.get("key")
        deployment = self.registry.deployment
        return key if isinstance(key, Wallet) else find_wallet(deployment, "client", key)

    @cached_property
    def policy(self) -> Policy:
        return ChainSettings.from_environment().policy()

    @cached_property
    def any_wallet(self) -> Wallet:
        """The wallet for simulations: the client's own, or else a random one."""
        with suppress(NoWallet):
            if self._owner is None:
                return self.wallet
        return Wallet(secrets.token_bytes(32))

    @cached_property
    def sender(self) -> PlanSender:
        return PlanSender(
            self.registry,
            self.policy,
            self.wallet,
            self._own_tasks,
            self.patience,
            self.report,
        )

    async def planner(self) -> AutomationPlanner:
        return AutomationPlanner(await self.connected(), self.policy, self.owner, self._own_tasks)

    async def applier(self, replaced: Sequence[int]) -> Applier:
        planner = await self.planner()
        return Applier(self.registry, planner, self.owner, self.patience, self.report, replaced)

    async def any_planner(self) -> AutomationPlanner:
        """Return a planner for simulations, which needs no key."""
        registry, wallet = await self.connected(), self.any_wallet
        owner = self._owner or wallet.address
        return AutomationPlanner(registry, self.policy, owner, lambda: self._tasks_of(wallet))

    def _own_tasks(self) -> TaskClient:
        if self._owner is not None:
            raise needs_own_key()
        return self._tasks_of(self.wallet)

    def _tasks_of(self, wallet: Wallet) -> TaskClient:
        if wallet.address not in self._task_clients:
            self._task_clients[wallet.address] = TaskClient(
                self.registry.deployment,
                key=wallet,
                node_url=self._options.get("node_url"),
                max_job_cost=self._options.get("max_job_cost"),
                max_total_cost=self._options.get("max_total_cost"),
                patience=self.patience,
            )
        return self._task_clients[wallet.address]

    def inspector(self, wallet: Wallet) -> Inspector:
        registry, hosts = self.registry, self.allowed_hosts
        return Inspector(
            registry.rpc, registry.deployment, wallet.address, self.policy, wallet, hosts
        )


def needs_own_key() -> InvalidInput:
    return InvalidInput(
        "A `compute:` call's result is sealed to its owner's key, and its task is stored as the "
        "automation is created. So the owner must be a wallet whose key sends it."
    )


def _log(message: str) -> None:
    warning = message.removeprefix("warning: ")
    log.log(logging.INFO if warning == message else logging.WARNING, "%s", warning)
