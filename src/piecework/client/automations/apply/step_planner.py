"""Builds the step for each file, from the rules in `matching` and `renewal`. It sends nothing."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from piecework.automation.history import History
from piecework.automation.pausing import is_paused, resume
from piecework.automation.state import AutomationStatus
from piecework.chain.tx.transactions import native_balance
from piecework.client.automations.apply import matching, renewal
from piecework.client.automations.apply.diffs import diff_of
from piecework.client.automations.apply.matching import FileMatch
from piecework.client.automations.apply.steps import ApplyStep
from piecework.client.automations.carry_over import same_program
from piecework.client.automations.create_update_plans import UpdateChanges, growth, update_plan
from piecework.client.automations.plan_sender import simulate_plan
from piecework.client.automations.planner import AutomationPlanner
from piecework.client.automations.plans import Plan
from piecework.client.automations.registry import AutomationRegistry
from piecework.conditions import decode
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.protocol.money import NATIVE_DECIMALS, format_amount


@dataclass(frozen=True)
class StepPlanner:
    registry: AutomationRegistry
    planner: AutomationPlanner
    now: int
    replaced: Collection[int]
    """The ended automations that the owner wants created again, whatever they did."""

    async def for_file(self, match: FileMatch) -> ApplyStep:
        history = match.history
        if history and matching.is_live(history, self.now):
            return await self._step(match, await self._update(match, history), history)
        if history and history.job.id not in self.replaced:
            plan = await self._left_ended(match, history)
            if plan is not None:
                return await self._step(match, plan, history)
        return await self._step(match, await self._creation(match), None)

    async def deletion(self, history: History) -> ApplyStep:
        plan = await self.planner.delete(history.job.id)
        plan = replace(plan, warnings=renewal.warnings_of_deletion(history.job))
        refund = f"- unspent: {self.registry.tokens(history.job.budget)}, refunded less the fee"
        return ApplyStep(None, history.job.id, "delete", matching.name_of(history), plan, (refund,))

    async def amount(self, token: str, atomic: int) -> str:
        if token == ZERO_ADDRESS:
            return f"{format_amount(atomic, NATIVE_DECIMALS)} of the native currency"
        name = "the payment token" if token == self.registry.payment_token else token
        return f"{format_amount(atomic, await self.registry.decimals_of(token))} of {name}"

    async def _step(self, match: FileMatch, plan: Plan, history: History | None) -> ApplyStep:
        step = ApplyStep(match.file, plan.automation_id, "unchanged", match.job.name, plan)
        if plan.terms is None:
            return step
        # An endpoint will not simulate what the owner cannot pay. That is the plan's `shortfall`.
        if not plan.coin or plan.coin <= await native_balance(self.registry.rpc, plan.owner):
            await simulate_plan(self.registry, plan)
        diff = list(diff_of(plan, history.job if history else None, self.registry.decimals))
        for token, atomic in plan.terms.funds:
            line = f"fund: {await self.amount(token, atomic)}" if atomic else f"sweep: {token}"
            diff.append(f"+ {line}")
        if plan.coin:
            diff.append(f"+ fund: {await self.amount(ZERO_ADDRESS, plan.coin)}")
        return replace(step, action="update" if history else "create", diff=tuple(diff))

    async def _creation(self, match: FileMatch) -> Plan:
        old = match.history.job if match.history else None
        paused = bool(old and is_paused(old.definition))
        plan = await self.planner.create(match.job, {"salt": match.salt}, paused=paused)
        assert plan.account is not None
        notes = [renewal.warning_of_replacement(old, plan.account)] if old else []
        notes += ["It starts paused, as the old one was."] if paused else []
        purpose = f"create the automation of {match.file}"
        return replace(plan, purpose=purpose, warnings=(*notes, *plan.warnings))

    async def _update(self, match: FileMatch, history: History) -> Plan:
        job, present = match.job, history.job
        if job.has_own_account and not present.has_own_account:
            raise InvalidInput(
                f"Automation {present.id} uses the default account, which cannot take `fund` or "
                "`sweep`. To replace it, delete it and apply again. The replacement gets a new "
                "address."
            )
        base, checked = await self.planner.recompile(job, history)
        added, _ = growth(history, checked)
        grown = replace(present, expires_at=present.expires_at + added.duration)
        longest = (await self.registry.fees_of(present.id)).max_duration
        about = (grown, checked.definition, job.duration, longest, self.now)
        changes = UpdateChanges(
            extension=renewal.added_time(*about),
            added_budget=renewal.added_budget(
                present.budget + added.budget, checked.definition, checked.compiled.budget
            ),
            only_once=True,
        )
        plan = await update_plan(self.registry, history, checked, changes, base)
        notes = ["It is paused, and stays so."] if is_paused(present.definition) else []
        return replace(plan, warnings=(*notes, *renewal.warnings_of_end(*about), *plan.warnings))

    async def _left_ended(self, match: FileMatch, history: History) -> Plan | None:
        """Return an empty plan if creating it again could repeat what has been done."""
        old, could_repeat = history.job, renewal.may_repeat(history, match.job, self.now)
        if not (could_repeat or await self._has_finished_the_same(match, history)):
            return None
        warning = renewal.warning_of_finish(old, could_repeat=could_repeat)
        left = Plan(f"leave automation {old.id}", old.owner, (), old.account, old.id)
        return replace(left, warnings=(warning,))

    async def _has_finished_the_same(self, match: FileMatch, history: History) -> bool:
        if not matching.has_finished(history):
            return False
        old, (_, checked) = history.job, await self.planner.recompile(match.job, history)
        # Any change, such as more gas, may be the fix for a failure.
        same = same_program if old.status is AutomationStatus.FAILED else matching.does_the_same
        return same(checked.definition, decode(resume(old.definition), old.metadata))
