"""Plans a set of job files against the chain, and carries the plan out.

The key's nonce is the lock. It is read before the automations are, and each transaction takes the
very next one or is not sent. So if anything else sends with the key, such as `apply` on another
machine or an interrupted one's last transaction, the rest of the plan is void and is made again.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from piecework.automation.history import History, HistoryLoader, load
from piecework.chain.errors import ChainError
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.transactions import nonce_of
from piecework.client.automations.apply import matching
from piecework.client.automations.apply.batch_guard import guard_calls
from piecework.client.automations.apply.step_planner import StepPlanner
from piecework.client.automations.apply.steps import ApplyPlan, ApplyStep, raise_faults
from piecework.client.automations.errors import (
    AutomationRefused,
    PayloadUnconfirmed,
    TransactionUnknown,
)
from piecework.client.automations.options import JobSource
from piecework.client.automations.plan_sender import NextNonce, PlanSender, Report
from piecework.client.automations.planner import AutomationPlanner, job_of
from piecework.client.automations.plans import Plan, approvals_for, combined, shortfall_of
from piecework.client.automations.registry import AutomationRegistry
from piecework.client.errors import InsufficientFunds
from piecework.client.retries import retry_deadline
from piecework.conditions import BadDefinition, Job, JobFileError
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.runtime.retry import Backoff
from piecework.runtime.tasks import all_of

MAX_FILES = 500
_MAX_PLANS = 20
_GIVING_WAY = Backoff(first=0.25, longest=30)


@dataclass(frozen=True)
class Applier:
    registry: AutomationRegistry
    planner: AutomationPlanner
    owner: str
    patience: float
    report: Report
    replaced: Collection[int] = ()

    async def plan(self, sources: Mapping[str, JobSource], prune: bool) -> ApplyPlan:
        jobs, histories = _parsed(sources), await self._histories()
        now = await next_block_time(self.registry.rpc)
        matches = matching.match(jobs, histories, now)
        strays = matching.to_prune(matches, histories, now) if prune else []
        planner, steps = StepPlanner(self.registry, self.planner, now, self.replaced), []
        faults = matching.replacement_faults(self.replaced, matches, histories, now)
        for match in matches:
            try:
                steps.append(await planner.for_file(match))
            except (InvalidInput, AutomationRefused, BadDefinition) as error:
                faults.append(_about(match.file, error))
        raise_faults(faults)
        # Deletions go first, so that a renamed job never runs under both names.
        steps = [await planner.deletion(each) for each in strays] + steps
        total = combined("apply the job files", self.owner, [step.plan for step in steps])
        amounts = {**total.tokens, ZERO_ADDRESS: total.coin}
        costs = [await planner.amount(token, each) for token, each in amounts.items() if each]
        shortfall = await shortfall_of(self.registry, total)
        return ApplyPlan(tuple(steps), total, tuple(costs), shortfall)

    async def plan_batch(self, sources: Mapping[str, JobSource], prune: bool) -> ApplyPlan:
        """Return a plan whose `total` can wait to be executed, and still create nothing twice."""
        # Like the nonce, the guard is read before the automations are.
        guard = await guard_calls(self.registry, self.owner)
        plan = await self.plan(sources, prune)
        if all(step.action != "create" for step in plan.steps):
            return plan
        return replace(plan, total=replace(plan.total, calls=(*guard, *plan.total.calls)))

    async def apply(
        self,
        sources: Mapping[str, JobSource],
        prune: bool,
        sender: PlanSender,
        on_plan: Callable[[ApplyPlan], None],
    ) -> list[ApplyStep]:
        jobs, done = _parsed(sources), list[ApplyStep]()
        for attempt in range(1, _MAX_PLANS + 1):
            nonce = NextNonce(await self._settled_nonce())
            try:
                plan = await self.plan(jobs, prune)
                on_plan(plan)
                await self._send(plan, sender, nonce, done)
            except (TransactionUnknown, PayloadUnconfirmed):
                raise
            except PieceworkError:
                if await nonce_of(self.registry.rpc, self.owner, pending=True) <= nonce.value:
                    raise
                self.report("Something else is sending with this key. Planning again.")
                await asyncio.sleep(_GIVING_WAY.jittered(attempt))
            else:
                ours = {step.file: step for step in done}
                deleted = [step for step in done if step.file is None]
                return deleted + [ours.get(step.file, step) for step in plan.steps if step.file]
        raise AutomationRefused(
            f"Something else keeps sending with the key of {self.owner}, so not every file was "
            "applied. Stop that, or give it another key, and apply again."
        )

    async def _send(
        self, plan: ApplyPlan, sender: PlanSender, nonce: NextNonce, done: list[ApplyStep]
    ) -> None:
        if plan.shortfall:
            raise InsufficientFunds(f"Cannot apply the files. {plan.shortfall} Nothing was sent.")
        # One approval serves every step. Any other token is approved to one job's account.
        shared = [each for each in plan.total.spends if each.token == self.registry.payment_token]
        for call in await approvals_for(self.registry, replace(plan.total, spends=tuple(shared))):
            await sender.run(Plan(f"approve the token {call.to}", self.owner, (call,)), nonce)
        for step in plan.steps:
            if not step.plan.changes_nothing:
                sent = await sender.run(step.plan, nonce)
                done.append(replace(step, id=sent.automation_id))

    async def _settled_nonce(self) -> int:
        """Return the key's next nonce, once none of its transactions waits for a block."""
        rpc, deadline, told = self.registry.rpc, retry_deadline(self.patience), False
        while (nonce := await nonce_of(rpc, self.owner)) < await nonce_of(
            rpc, self.owner, pending=True
        ):
            if not told:
                self.report("Waiting for an earlier transaction of this key to be mined.")
                told = True
            if not await deadline.sleep():
                raise ChainError(
                    f"An earlier transaction of {self.owner}, with nonce {nonce}, is still not "
                    "mined. Apply again once it is mined or replaced."
                )
        return nonce

    async def _histories(self) -> list[History]:
        """Return the owner's automations, once the logs agree with the registry's state.

        An endpoint's logs may lag, and a payment that they left out would be repeated.
        """
        registry, deadline = self.registry, retry_deadline(self.patience)
        loader = HistoryLoader(registry.rpc, registry.deployment, self.owner)
        newest = await registry.contract.read("jobCount")
        while True:
            if not newest or await load(registry.rpc, registry.deployment, newest):
                histories = await loader.load()
                jobs = [each.job for each in histories if not each.job.ended]
                rows = await all_of(registry.row(job.id) for job in jobs)
                if [(r.revision, r.ended) for r in rows] == [(j.revision, False) for j in jobs]:
                    return histories
            if not await deadline.sleep():
                raise ChainError("The RPC endpoint's logs lag behind its state. Use another.")


def _parsed(sources: Mapping[str, JobSource]) -> dict[str, Job]:
    if not 0 < len(sources) <= MAX_FILES:
        raise InvalidInput(f"`apply` takes from 1 to {MAX_FILES} jobs, and not {len(sources):,}.")
    jobs, faults = {}, []
    for file, source in sources.items():
        try:
            jobs[file] = job_of(source)
        except JobFileError as error:
            faults.append(_about(file, error))
    raise_faults(faults + matching.name_faults(jobs))
    return jobs


def _about(file: str, error: PieceworkError) -> str:
    text = str(error).removesuffix(" Nothing was sent.")
    return text if text.startswith((f"{file},", f"{file}:")) else f"{file}: {text}"
