"""The automations client. `Automations` runs this same class on a loop of its own."""

import builtins
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, Unpack

from piecework.automation.health import DEFAULT_COIN_PRICE
from piecework.automation.history import History, HistoryLoader
from piecework.automation.inspection import Diagnosis, Inspector, NotRunnable
from piecework.automation.state import AutomationState
from piecework.chain.abi.calls import Call
from piecework.chain.deployment import find_deployment
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.rpc.contract import Contract
from piecework.chain.settings import ChainSettings
from piecework.chain.tx.policy import Policy
from piecework.client.automations import waiting
from piecework.client.automations.apply.applier import Applier
from piecework.client.automations.apply.steps import ApplyPlan, ApplyStep
from piecework.client.automations.compute_tasks import TaskClient
from piecework.client.automations.errors import AutomationRefused
from piecework.client.automations.estimates import Estimate, estimate_of
from piecework.client.automations.health_checker import HealthChecker
from piecework.client.automations.job_simulation import JobSimulation, JobSimulator
from piecework.client.automations.options import (
    AutomationsOptions,
    CallOptions,
    CreateOptions,
    JobSource,
    UpdateOptions,
)
from piecework.client.automations.plan_sender import PlanSender, Sent, simulate_plan
from piecework.client.automations.planner import AutomationPlanner, history_of, job_of, salt_for
from piecework.client.automations.plans import Plan, approvals_for, shortfall_of
from piecework.client.automations.registry import AutomationRegistry, salt_of
from piecework.client.automations.safe_batch import batch_file
from piecework.client.automations.views import Automation, AutomationFilter, view_of
from piecework.client.inputs import Tokens, atomic
from piecework.client.settings import DEFAULT_PATIENCE, DeploymentSource, reject_unknown_options
from piecework.keys.keystore import NoWallet, find_wallet
from piecework.keys.wallet import Wallet
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import parse_address

log = logging.getLogger(__name__)


class AsyncAutomations:
    """A client for one wallet's automations, which talks to the chain. Reading needs no key.

    Amounts that you give are whole tokens, as strings. Amounts that you get are atomic integers.
    """

    def __init__(self, deployment: DeploymentSource = None, **options: Unpack[AutomationsOptions]):
        reject_unknown_options(options, AutomationsOptions)
        found = find_deployment(deployment)
        self._options = options
        self._owner = None if (owner := options.get("owner")) is None else parse_address(owner)
        self._patience = options.get("patience", DEFAULT_PATIENCE)
        self._report = options.get("report", _log)
        self._registry = AutomationRegistry(Rpc.of(found), found)
        self._task_clients: dict[str, TaskClient] = {}
        self._loaders: dict[str | None, HistoryLoader] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Automations that were created keep running."""
        for tasks in self._task_clients.values():
            await tasks.close()
        await self._registry.rpc.aclose()

    @property
    def address(self) -> str:
        """The owner: the `owner` option, or else the key's address."""
        return self._owner or self._wallet.address

    async def decimals(self) -> int:
        """Return the payment token's decimals."""
        return (await self._connected()).decimals

    # The owner

    async def estimate(self, job: JobSource, *, coin_price: Tokens | None = None) -> Estimate:
        """Estimate a job's costs. `coin_price` is the native currency's price, in whole tokens."""
        job, registry = job_of(job), await self._connected()
        price = atomic(coin_price or str(DEFAULT_COIN_PRICE), registry.decimals, "coin_price")
        _, checked = await (await self._any_planner()).compile(job, salt_for(job, None))
        return await estimate_of(registry, self._policy, job, checked, price)

    async def create(self, job: JobSource, **options: Unpack[CreateOptions]) -> Automation:
        """Approve, pay and create. Returns the automation as it was created."""
        plan = await self.plan_create(job, **options)
        sent = await self.send(plan)
        history = waiting.as_created(sent)
        return _with_outcome(await self._view(history, history.job.created_at), plan, sent)

    async def update(
        self, automation_id: int, job: JobSource | None = None, **options: Unpack[UpdateOptions]
    ) -> Automation:
        """Change what the job and the options change. If that is nothing, nothing is sent."""
        return await self._changed(await self.plan_update(automation_id, job, **options))

    async def delete(self, automation_id: int) -> Automation:
        """Cancel an automation, and refund its budget less the cancellation fee."""
        return await self._changed(await self.plan_delete(automation_id))

    async def pause(self, automation_id: int) -> Automation:
        """Keep anyone from running it. It keeps its account, state, money and expiry."""
        return await self._changed(await self.plan_pause(automation_id))

    async def resume(self, automation_id: int) -> Automation:
        return await self._changed(await self.plan_resume(automation_id))

    async def apply(
        self,
        jobs: Mapping[str, JobSource],
        *,
        prune: bool = False,
        replace: Sequence[int] = (),
        on_plan: Callable[[ApplyPlan], None] = lambda plan: None,
    ) -> builtins.list[ApplyStep]:
        """Make the owner's automations match `jobs`, by name. It is safe to repeat.

        The keys are for your own use, such as file names. `prune` deletes those of other names.
        `replace` names ended automations to create again, though that repeats their runs.
        `on_plan` sees each plan before any of it is sent.
        """
        return await (await self._applier(replace)).apply(jobs, prune, self._sender, on_plan)

    async def call(
        self,
        to: str,
        function: str | None = None,
        args: Sequence[object] = (),
        **options: Unpack[CallOptions],
    ) -> Sent:
        """Make any call from an account of this owner's: by default, the default account."""
        return await self.send(await self.plan_call(to, function, args, **options))

    async def withdraw(self, *, to: str | None = None) -> int:
        """Withdraw all that the registry owes, and return how much that was."""
        owed = await self._debts()
        for debt in owed.items():
            await self.send((await self._planner()).withdraw(dict([debt]), to))
        return sum(owed.values())

    async def owed(self) -> int:
        """Return what the registry owes this wallet: rewards, and undelivered refunds."""
        return sum((await self._debts()).values())

    async def account(self, salt: str | None = None) -> str:
        """Return the address of the default account, or of a salt's, deployed or not."""
        return await (await self._connected()).account_of(self.address, salt_of(salt))

    # The same in two steps: build a plan, then send it or export it

    async def plan_create(self, job: JobSource, **options: Unpack[CreateOptions]) -> Plan:
        reject_unknown_options(options, CreateOptions)
        job = job_of(job)
        return await (await self._planner()).create(job, options)

    async def plan_update(
        self, automation_id: int, job: JobSource | None = None, **options: Unpack[UpdateOptions]
    ) -> Plan:
        reject_unknown_options(options, UpdateOptions)
        job = None if job is None else job_of(job)
        return await (await self._planner()).update(automation_id, job, options)

    async def plan_delete(self, automation_id: int) -> Plan:
        return await (await self._planner()).delete(automation_id)

    async def plan_pause(self, automation_id: int) -> Plan:
        return await (await self._planner()).set_paused(automation_id, True)

    async def plan_resume(self, automation_id: int) -> Plan:
        return await (await self._planner()).set_paused(automation_id, False)

    async def plan_apply(
        self, jobs: Mapping[str, JobSource], *, prune: bool = False, replace: Sequence[int] = ()
    ) -> ApplyPlan:
        """Return what `apply` would do. Its `total` is for `safe_batch`."""
        return await (await self._applier(replace)).plan_batch(jobs, prune)

    async def plan_call(
        self,
        to: str,
        function: str | None = None,
        args: Sequence[object] = (),
        **options: Unpack[CallOptions],
    ) -> Plan:
        reject_unknown_options(options, CallOptions)
        return await (await self._planner()).call(to, function, args, options)

    async def plan_withdraw(self, *, to: str | None = None) -> Plan:
        if not (owed := await self._debts()):
            raise AutomationRefused(f"The registry owes {self.address} nothing.")
        return (await self._planner()).withdraw(owed, to)

    async def send(self, plan: Plan) -> Sent:
        """Send a plan's transactions, if the wallet covers them all. This is not idempotent."""
        await self._connected()
        for warning in plan.warnings:
            self._report(f"warning: {warning}")
        return await self._sender.run(plan)

    async def safe_batch(self, plan: Plan) -> dict[str, Any]:
        """Return the plan and its approvals as the JSON that Safe's Transaction Builder imports."""
        registry = await self._connected()
        if plan.tasks:
            raise _needs_own_key()
        if (shortfall := await shortfall_of(registry, plan)) is None:
            await simulate_plan(registry, plan)
        for warning in filter(None, (*plan.warnings, shortfall)):
            self._report(f"warning: {warning}")
        return batch_file(
            [*await approvals_for(registry, plan, later=True), *plan.calls],
            safe=plan.owner,
            chain_id=registry.deployment.chain_id,
            name=f"piecework: {plan.purpose}",
            created_at=await next_block_time(registry.rpc),
        )

    # Anyone

    async def execute(self, automation_id: int) -> Automation:
        """Run it as a keeper would. A paid run whose calls fail does not raise: see `history`."""
        job = await self._state_of(automation_id)
        try:
            async with self._inspector(self._wallet) as inspector:
                call = await inspector.prepare(job)
        except NotRunnable as error:
            raise AutomationRefused(str(error)) from None
        return await self._send_call("execute", job, call)

    async def evict(self, automation_id: int) -> Automation:
        """End one whose duration has run out. Its owner is refunded, and the caller rewarded."""
        job = await self._state_of(automation_id)
        return await self._send_call("evict", job, self._registry.contract.call("evict", job.id))

    async def sweep(self, automation_id: int) -> Automation:
        """Send what an ended automation's own account still holds to its owner."""
        job = await self._state_of(automation_id)
        swept = await self._send_call("sweep", job, self._registry.contract.call("sweep", job.id))
        if swept.unreturned:
            raise AutomationRefused(
                f"The sweep could not send {', '.join(swept.unreturned)} to the owner, and sent "
                f"the rest. The owner can move it with `piecework automation call --id {job.id}`."
            )
        return swept

    async def get(self, automation_id: int) -> Automation:
        registry = await self._connected()
        history = await history_of(registry, automation_id)
        return await self._view(history, await next_block_time(registry.rpc))

    async def list(
        self,
        *,
        name: str = "",
        description: str = "",
        labels: Sequence[str] = (),
        status: str | None = None,
        everyones: bool = False,
    ) -> builtins.list[Automation]:
        """Return the owner's automations, newest first. Texts match in part, ignoring case."""
        wanted, registry = (
            AutomationFilter(name, description, labels, status),
            await self._connected(),
        )
        owner = None if everyones else self.address
        if owner not in self._loaders:
            self._loaders[owner] = HistoryLoader(registry.rpc, registry.deployment, owner)
        histories = await self._loaders[owner].load()
        now = await next_block_time(registry.rpc)
        shown = [each for each in reversed(histories) if wanted.matches(view_of(each, now))]
        return await self._health_checker.views(shown, now)

    async def check(self, automation_id: int) -> Diagnosis:
        """Return whether it can run now, and if not, why: each clause with its current values."""
        job = await self._state_of(automation_id)
        async with self._inspector(self._any_wallet) as inspector:
            return self._health_checker.priced(await inspector.diagnose(job))

    async def simulate(self, job: JobSource, *, salt: str | None = None) -> JobSimulation:
        """Return what a job would do now: its clauses, calls and balance changes. Sends nothing."""
        job = job_of(job)
        plan, checked = await (await self._any_planner()).compile(job, salt_for(job, salt))
        assert plan.account is not None
        about = (checked, plan.owner, plan.account, self._options.get("allow_hosts", ()))
        return await JobSimulator(self._registry, self._policy, *about).run()

    async def wait(
        self, automation_id: int, *, runs: int | None = None, timeout: float | None = None
    ) -> Automation:
        """Wait until it has ended, or has run `runs` times in all."""
        await self._state_of(automation_id)
        found = await waiting.wait(self._registry, automation_id, runs, timeout, self._patience)
        return await self._view(*found)

    async def _connected(self) -> AutomationRegistry:
        await self._registry.verify()
        return self._registry

    async def _debts(self) -> dict[Contract, int]:
        """Return what each contract owes. Rewards for runs on logs are with the event trigger."""
        registry = await self._connected()
        debtors = filter(None, [registry.contract, registry.contracts.event_trigger])
        owed = {each: int(await each.read("balanceOf", self.address)) for each in debtors}
        return {each: amount for each, amount in owed.items() if amount}

    async def _view(self, history: History, now: int) -> Automation:
        return (await self._health_checker.views([history], now))[0]

    @cached_property
    def _health_checker(self) -> HealthChecker:
        hosts, price = self._options.get("allow_hosts", ()), self._options.get("coin_price")
        return HealthChecker(self._registry, self._policy, hosts, price)

    async def _state_of(self, automation_id: int) -> AutomationState:
        return (await history_of(await self._connected(), automation_id)).job

    @cached_property
    def _wallet(self) -> Wallet:
        key = self._options.get("key")
        deployment = self._registry.deployment
        return key if isinstance(key, Wallet) else find_wallet(deployment, "client", key)

    @cached_property
    def _policy(self) -> Policy:
        return ChainSettings.from_environment().policy()

    @cached_property
    def _any_wallet(self) -> Wallet:
        """The wallet for simulations: the client's own, or else a random one."""
        with suppress(NoWallet):
            if self._owner is None:
                return self._wallet
        return Wallet(secrets.token_bytes(32))

    @cached_property
    def _sender(self) -> PlanSender:
        return PlanSender(
            self._registry,
            self._policy,
            self._wallet,
            self._own_tasks,
            self._patience,
            self._report,
        )

    async def _planner(self) -> AutomationPlanner:
        return AutomationPlanner(
            await self._connected(), self._policy, self.address, self._own_tasks
        )

    async def _applier(self, replaced: Sequence[int]) -> Applier:
        planner = await self._planner()
        return Applier(
            self._registry, planner, self.address, self._patience, self._report, replaced
        )

    async def _any_planner(self) -> AutomationPlanner:
        """Return a planner for simulations, which needs no key."""
        registry, wallet = await self._connected(), self._any_wallet
        owner = self._owner or wallet.address
        return AutomationPlanner(registry, self._policy, owner, lambda: self._tasks_of(wallet))

    def _own_tasks(self) -> TaskClient:
        if self._owner is not None:
            raise _needs_own_key()
        return self._tasks_of(self._wallet)

    def _tasks_of(self, wallet: Wallet) -> TaskClient:
        if wallet.address not in self._task_clients:
            self._task_clients[wallet.address] = TaskClient(
                self._registry.deployment,
                key=wallet,
                node_url=self._options.get("node_url"),
                max_job_cost=self._options.get("max_job_cost"),
                max_total_cost=self._options.get("max_total_cost"),
                patience=self._patience,
            )
        return self._task_clients[wallet.address]

    def _inspector(self, wallet: Wallet) -> Inspector:
        registry, hosts = self._registry, self._options.get("allow_hosts", ())
        return Inspector(
            registry.rpc, registry.deployment, wallet.address, self._policy, wallet, hosts
        )

    async def _send_call(self, verb: str, job: AutomationState, call: Call) -> Automation:
        purpose = f"{verb} automation {job.id}"
        return await self._changed(Plan(purpose, self._wallet.address, (call,), None, job.id))

    async def _changed(self, plan: Plan) -> Automation:
        sent = await self.send(plan)
        if plan.changes_nothing:
            assert plan.automation_id is not None
            return _with_outcome(await self.get(plan.automation_id), plan, sent)
        found = await waiting.after(self._registry, sent, self._patience)
        return _with_outcome(await self._view(*found), plan, sent)


def _with_outcome(automation: Automation, plan: Plan, sent: Sent) -> Automation:
    warnings = plan.warnings or automation.warnings
    return replace(automation, warnings=warnings, transactions=sent.transactions)


def _needs_own_key() -> InvalidInput:
    return InvalidInput(
        "A `compute:` call's result is sealed to its owner's key, and its task is stored as the "
        "automation is created. So the owner must be a wallet whose key sends it."
    )


def _log(message: str) -> None:
    warning = message.removeprefix("warning: ")
    log.log(logging.INFO if warning == message else logging.WARNING, "%s", warning)
