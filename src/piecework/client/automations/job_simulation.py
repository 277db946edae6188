"""What a job file would do if it were created and run now. It sends nothing."""

from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from piecework.automation.fetching import Fetcher
from piecework.automation.outside_values import OutsideValues
from piecework.automation.recent_logs import FoundLog, LogSearch
from piecework.automation.verdicts import CONDITION_FALSE, format_time
from piecework.chain.abi.calls import Call
from piecework.chain.proofs.window import HISTORY_WINDOW
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.next_block import next_block
from piecework.chain.tx.policy import Policy
from piecework.client.automations.call_simulation import BalanceChange, SimulatedCalls
from piecework.client.automations.compilation import CheckedJob
from piecework.client.automations.dry_run import DryRun
from piecework.client.automations.registry import AutomationRegistry
from piecework.conditions import Condition, Context, Fault, due_time, explain, next_due
from piecework.conditions.call_text import CallDescriber
from piecework.conditions.errors import NoLog
from piecework.protocol.ids import ZERO_ADDRESS, to_hex

_LOGS_TRIED = 200


@dataclass(frozen=True)
class CallOutcome:
    number: int
    to: str | None
    selector: str | None
    succeeds: bool | None
    """None if it was not simulated."""
    reason: str | None = None
    text: str | None = None
    """Its function and arguments, if they are known."""


@dataclass(frozen=True)
class JobSimulation:
    """A job's conditions and calls, with its account funded as `fund` says."""

    account: str
    runnable: bool
    """It is due, its condition holds, and no call fails."""
    will_fail: bool
    """A call fails or the condition cannot be computed, whether or not a run is due."""
    reason: str
    conditions: list[Condition]
    execution: int
    """The one whose calls were tried: the first that holds, or else the first."""
    calls: list[CallOutcome]
    balance_changes: list[BalanceChange] | None
    """Empty if a call fails, and None if the endpoint cannot simulate calls in sequence."""
    log: str | None
    """For a job with an event, the transaction whose log it was shown."""
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class JobSimulator:
    registry: AutomationRegistry
    policy: Policy
    checked: CheckedJob
    owner: str
    account: str
    hosts: Sequence[str]

    async def run(self) -> JobSimulation:
        definition, compiled, rpc = (
            self.checked.definition,
            self.checked.compiled,
            self.registry.rpc,
        )
        now = await next_block_time(rpc)
        block = await next_block(rpc, self.account, now, self.policy)
        async with aclosing(Fetcher(self.hosts)) as fetcher:
            gathered = await OutsideValues(fetcher, None, 0, "").gather(definition, now)
        funds = dict(compiled.funds) | {ZERO_ADDRESS: compiled.native}
        context = Context(now, block.number, 0, self.owner, self.account)
        moved = {token: amount for token, amount in funds.items() if amount}
        dry_run = DryRun(rpc, block, definition, context, moved, gathered.values)
        # A new job ignores earlier logs, and those are all that there are to try.
        await dry_run.start({definition.event.since_key: 0} if definition.event else {})
        found = None
        if definition.event:
            logs = await LogSearch(rpc, block.head, definition.event).logs(HISTORY_WINDOW)
            found = await self._show_one(dry_run, logs[-_LOGS_TRIED:])

        chosen, reason, is_broken = await self._choose(dry_run, now)
        simulator = await dry_run.simulator()
        outcome = await dry_run.outcome(chosen or 0, simulator)
        if outcome.idle and outcome.unmeasured and definition.resolver:
            reason = reason or "its resolver's check says that there is nothing to do"
        if outcome.failure or outcome.fault:
            reason = reason or outcome.failure or str(outcome.fault)
        steps, describer = definition.executions[chosen or 0].calls, CallDescriber(definition)
        calls = [
            replace(_call_outcome(i, len(steps), simulator.tried, outcome), text=describer.text(s))
            for i, s in enumerate(steps)
        ]
        return JobSimulation(
            account=self.account,
            runnable=reason is None,
            will_fail=is_broken or outcome.failure is not None,
            reason=reason or "it could run now",
            conditions=await dry_run.computed(explain, dry_run.evaluator),
            execution=chosen or 0,
            calls=calls,
            balance_changes=[] if outcome.unmeasured else await simulator.balance_changes([*funds]),
            log=found.tx_hash if found else None,
            warnings=(*gathered.problems, *self._warnings()),
        )

    async def _show_one(self, dry_run: DryRun, logs: list[FoundLog]) -> FoundLog | None:
        """Show it the newest log for which a condition holds, or else the newest."""
        keeper = next(iter(self.checked.definition.keepers), ZERO_ADDRESS)
        for found in reversed(logs):
            dry_run.show(found.log._replace(keeper=keeper))
            with suppress(Fault):
                if await dry_run.computed(dry_run.evaluator.choose) is not None:
                    return found
        if logs:
            dry_run.show(logs[-1].log._replace(keeper=keeper))
        return logs[-1] if logs else None

    async def _choose(self, dry_run: DryRun, now: int) -> tuple[int | None, str | None, bool]:
        """Return the execution that holds, why no run is due, and whether that is an error."""
        try:
            chosen = await dry_run.computed(dry_run.evaluator.choose)
        except NoLog:
            return None, "there is no recent log of its event to try it on", False
        except Fault as fault:
            return None, str(fault), fault.name != "InputRefused"
        clocks = (self.checked.definition.schedule, now, 0, now)
        if chosen is None:
            return None, CONDITION_FALSE, False
        if due_time(*clocks) is None and (upcoming := next_due(*clocks)):
            return chosen, f"it is not due until {format_time(upcoming)}", False
        return chosen, None, False

    def _warnings(self) -> list[str]:
        """Return the warnings, but for those about failing calls, which the report has already."""
        return [each for each in self.checked.warnings if each not in self.checked.calls.failures]


def _call_outcome(
    index: int, count: int, tried: Sequence[Call], outcome: SimulatedCalls
) -> CallOutcome:
    call = tried[index] if index < len(tried) else None
    what = (
        index + 1,
        call.to if call else None,
        to_hex(call.data[:4]) if call and call.data else None,
    )
    first_unmeasured = count - outcome.unmeasured
    if index < first_unmeasured:
        return CallOutcome(*what, True)
    if index > first_unmeasured:
        return CallOutcome(*what, None, "is not reached")
    if outcome.failure:
        return CallOutcome(
            *what, False, outcome.failure.partition(") ")[2] if call else outcome.failure
        )
    cause = outcome.fault or "its resolver's check gives no data"
    return CallOutcome(*what, None, f"cannot be tried: {cause}")
