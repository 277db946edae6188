"""The automations client. `Automations` runs this same class on a loop of its own."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from piecework.automation.health import DEFAULT_COIN_PRICE
from piecework.automation.history import History, HistoryLoader
from piecework.automation.inspection import Diagnosis, NotRunnable
from piecework.automation.state import AutomationState
from piecework.chain.abi.calls import Call
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.rpc.contract import Contract
from piecework.client.automations import waiting
from piecework.client.automations.apply.steps import ApplyPlan, ApplyStep
from piecework.client.automations.errors import AutomationRefused
from piecework.client.automations.estimates import Estimate, estimate_of
from piecework.client.automations.job_simulation import JobSimulation, JobSimulator
from piecework.client.automations.options import (
    AutomationsOptions,
    CallOptions,
    CreateOptions,
    JobSource,
    UpdateOptions,
)
from piecework.client.automations.parts import ClientParts, needs_own_key
from piecework.client.automations.plan_sender import Sent, simulate_plan
from piecework.client.automations.planner import history_of, job_of, salt_for
from piecework.client.automations.plans import Plan, approvals_for, shortfall_of
from piecework.client.automations.registry import salt_of
from piecework.client.automations.safe_batch import batch_file
from piecework.client.automations.views import Automation, AutomationFilter, view_of
from piecework.client.inputs import Tokens, atomic
from piecework.client.settings import DeploymentSource, reject_unknown_options


class AsyncAutomations:
    """A client for one wallet's automations, which talks to the chain. Reading needs no key.

    Amounts that you give are whole tokens, as strings. Amounts that you get are atomic integers.
    """

    def __init__(self, deployment: DeploymentSource = None, **options: Unpack[AutomationsOptions]):
        reject_unknown_options(options, AutomationsOptions)
        self._parts = ClientParts(deployment, options)
        self._registry = self._parts.registry
        self._loaders: dict[str | None, HistoryLoader] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Automations that were created keep running."""
        await self._parts.close()

    @property
    def address(self) -> str:
        """The owner: the `owner` option, or else the key's address."""
        return self._parts.owner

    async def decimals(self) -> int:
        """Return the payment token's decimals."""
        return (await self._parts.connected()).decimals

    # The owner

    async def estimate(self, job: JobSource, *, coin_price: Tokens | None = None) -> Estimate:
        """Estimate a job's costs. `coin_price` is the native currency's price, in whole tokens."""
        job, registry = job_of(job), await self._parts.connected()
        price = atomic(coin_price or str(DEFAULT_COIN_PRICE), registry.decimals, "coin_price")
        _, checked = await (await self._parts.any_planner()).compile(job, salt_for(job, None))
        return await estimate_of(registry, self._parts.policy, job, checked, price)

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
        return await (await self._parts.applier(replace)).apply(
            jobs, prune, self._parts.sender, on_plan
        )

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
            await self.send((await self._parts.planner()).withdraw(dict([debt]), to))
        return sum(owed.values())

    async def owed(self) -> int:
        """Return what the registry owes this wallet: rewards, and undelivered refunds."""
        return sum((await self._debts()).values())

    async def account(self, salt: str | None = None) -> str:
        """Return the address of the default account, or of a salt's, deployed or not."""
        return await (await self._parts.connected()).account_of(self.address, salt_of(salt))

    # The same in two steps: build a plan, then send it or export it

    async def plan_create(self, job: JobSource, **options: Unpack[CreateOptions]) -> Plan:
        reject_unknown_options(options, CreateOptions)
        job = job_of(job)
        return await (await self._parts.planner()).create(job, options)

    async def plan_update(
        self, automation_id: int, job: JobSource | None = None, **options: Unpack[UpdateOptions]
    ) -> Plan:
        reject_unknown_options(options, UpdateOptions)
        job = None if job is None else job_of(job)
        return await (await self._parts.planner()).update(automation_id, job, options)

    async def plan_delete(self, automation_id: int) -> Plan:
        return await (await self._parts.planner()).delete(automation_id)

    async def plan_pause(self, automation_id: int) -> Plan:
        return await (await self._parts.planner()).set_paused(automation_id, True)

    async def plan_resume(self, automation_id: int) -> Plan:
        return await (await self._parts.planner()).set_paused(automation_id, False)

    async def plan_apply(
        self, jobs: Mapping[str, JobSource], *, prune: bool = False, replace: Sequence[int] = ()
    ) -> ApplyPlan:
        """Return what `apply` would do. Its `total` is for `safe_batch`."""
        return await (await self._parts.applier(replace)).plan_batch(jobs, prune)

    async def plan_call(
        self,
        to: str,
        function: str | None = None,
        args: Sequence[object] = (),
        **options: Unpack[CallOptions],
    ) -> Plan:
        reject_unknown_options(options, CallOptions)
        return await (await self._parts.planner()).call(to, function, args, options)

    async def plan_withdraw(self, *, to: str | None = None) -> Plan:
        if not (owed := await self._debts()):
            raise AutomationRefused(f"The registry owes {self.address} nothing.")
        return (await self._parts.planner()).withdraw(owed, to)

    async def send(self, plan: Plan) -> Sent:
        """Send a plan's transactions, if the wallet covers them all. This is not idempotent."""
        await self._parts.connected()
        for warning in plan.warnings:
            self._parts.report(f"warning: {warning}")
        return await self._parts.sender.run(plan)

    async def safe_batch(self, plan: Plan) -> dict[str, Any]:
        """Return the plan and its approvals as the JSON that Safe's Transaction Builder imports."""
        registry = await self._parts.connected()
        if plan.tasks:
            raise needs_own_key()
        if (shortfall := await shortfall_of(registry, plan)) is None:
            await simulate_plan(registry, plan)
        for warning in filter(None, (*plan.warnings, shortfall)):
            self._parts.report(f"warning: {warning}")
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
            async with self._parts.inspector(self._parts.wallet) as inspector:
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
        registry = await self._parts.connected()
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
            await self._parts.connected(),
        )
        owner = None if everyones else self.address
        if owner not in self._loaders:
            self._loaders[owner] = HistoryLoader(registry.rpc, registry.deployment, owner)
        histories = await self._loaders[owner].load()
        now = await next_block_time(registry.rpc)
        shown = [each for each in reversed(histories) if wanted.matches(view_of(each, now))]
        return await self._parts.health_checker.views(shown, now)

    async def check(self, automation_id: int) -> Diagnosis:
        """Return whether it can run now, and if not, why: each clause with its current values."""
        job = await self._state_of(automation_id)
        async with self._parts.inspector(self._parts.any_wallet) as inspector:
            return self._parts.health_checker.priced(await inspector.diagnose(job))

    async def simulate(self, job: JobSource, *, salt: str | None = None) -> JobSimulation:
        """Return what a job would do now: its clauses, calls and balance changes. Sends nothing."""
        job = job_of(job)
        plan, checked = await (await self._parts.any_planner()).compile(job, salt_for(job, salt))
        assert plan.account is not None
        about = (checked, plan.owner, plan.account, self._parts.allowed_hosts)
        return await JobSimulator(self._registry, self._parts.policy, *about).run()

    async def wait(
        self, automation_id: int, *, runs: int | None = None, timeout: float | None = None
    ) -> Automation:
        """Wait until it has ended, or has run `runs` times in all."""
        await self._state_of(automation_id)
        found = await waiting.wait(
            self._registry, automation_id, runs, timeout, self._parts.patience
        )
        return await self._view(*found)

    async def _debts(self) -> dict[Contract, int]:
        """Return what each contract owes. Rewards for runs on logs are with the event trigger."""
        registry = await self._parts.connected()
        debtors = filter(None, [registry.contract, registry.contracts.event_trigger])
        owed = {each: int(await each.read("balanceOf", self.address)) for each in debtors}
        return {each: amount for each, amount in owed.items() if amount}

    async def _view(self, history: History, now: int) -> Automation:
        return (await self._parts.health_checker.views([history], now))[0]

    async def _state_of(self, automation_id: int) -> AutomationState:
        return (await history_of(await self._parts.connected(), automation_id)).job

    async def _send_call(self, verb: str, job: AutomationState, call: Call) -> Automation:
        purpose = f"{verb} automation {job.id}"
        return await self._changed(Plan(purpose, self._parts.wallet.address, (call,), None, job.id))

    async def _changed(self, plan: Plan) -> Automation:
        sent = await self.send(plan)
        if plan.changes_nothing:
            assert plan.automation_id is not None
            return _with_outcome(await self.get(plan.automation_id), plan, sent)
        found = await waiting.after(self._registry, sent, self._parts.patience)
        return _with_outcome(await self._view(*found), plan, sent)


def _with_outcome(automation: Automation, plan: Plan, sent: Sent) -> Automation:
    warnings = plan.warnings or automation.warnings
    return replace(automation, warnings=warnings, transactions=sent.transactions)
