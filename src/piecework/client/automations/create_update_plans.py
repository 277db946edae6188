"""The plans of `create` and `update`: what they cost, and who pulls what."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from piecework.automation.history import History
from piecework.automation.pausing import is_paused, pause, resume
from piecework.automation.state import AutomationState
from piecework.chain.rpc.blocks import head_height
from piecework.client.automations.carry_over import same_program
from piecework.client.automations.compilation import CheckedJob, funded_so_far
from piecework.client.automations.errors import AutomationRefused
from piecework.client.automations.plans import Plan, RegistryTerms, Spend, spends_of
from piecework.client.automations.registry import AutomationRegistry, FeeSettings
from piecework.client.automations.views import guard_warnings
from piecework.client.orders import Draft
from piecework.conditions import decode, with_reward
from piecework.conditions.encoding.encoder import with_new_hash
from piecework.conditions.job import Job
from piecework.conditions.language.literals import format_duration
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import ZERO_ADDRESS

# Others' automations may come first and lengthen the queue, which past a point raises the fee.
QUEUE_ALLOWANCE = 100


class FeeQuote(NamedTuple):
    creation: int
    maintenance: int
    protocol: int


@dataclass(frozen=True)
class UpdateChanges:
    """What an update asks for beside a new definition, in atomic units and seconds."""

    reward: int | None = None
    added_budget: int = 0
    extension: int = 0
    recompile: bool = False
    paused: bool | None = None
    """None leaves it as it is."""
    only_once: bool = False
    """Make the registry refuse a second copy of the update, which would pay twice."""


async def quote_for(registry: AutomationRegistry, job: Job, checked: CheckedJob) -> FeeQuote:
    fees, compiled = await registry.fee_settings(), checked.compiled
    if checked.definition.reward_min < fees.min_reward:
        least = registry.tokens(fees.min_reward)
        raise job.place_of("reward").error(f"The reward is under the registry's minimum, {least}.")
    if compiled.duration > fees.max_duration:
        raise job.place_of("duration").error(_too_long(fees))
    return FeeQuote(*await registry.contract.read("quote", compiled.duration, compiled.escrow))


async def creation_plan(
    registry: AutomationRegistry,
    job: Job,
    checked: CheckedJob,
    base: Plan,
    salt: bytes,
    max_fee: int | None,
) -> Plan:
    compiled, fee = checked.compiled, sum(await quote_for(registry, job, checked))
    fees, queue = await registry.fee_settings(), await registry.contract.read("queueLength")
    allowance = fees.creation_fee(queue + QUEUE_ALLOWANCE) - fees.creation_fee(queue)
    terms = RegistryTerms(
        compiled.definition,
        compiled.metadata,
        compiled.duration,
        compiled.budget,
        compiled.funds,
        tuple(task.job_id for task in base.tasks),
        _most(registry, fee, fee + allowance if max_fee is None else max_fee),
    )
    call = replace(registry.contract.call("create", terms, salt), value=compiled.native)
    spends = _spends(registry, base, terms, compiled.escrow)
    base = replace(base, terms=terms, escrow=compiled.escrow, warnings=checked.warnings)
    return replace(base, calls=(call,), fee=fee, spends=spends)


async def update_plan(
    registry: AutomationRegistry,
    history: History,
    replacement: CheckedJob | None,
    changes: UpdateChanges,
    base: Plan,
) -> Plan:
    present = history.job
    written = resume(present.definition)
    before = decode(written, present.metadata)
    terms, value = RegistryTerms(written, present.metadata, 0, 0, (), (), 0), 0
    if replacement is not None:
        terms, value = growth(history, replacement, base.tasks)
        base = replace(base, warnings=replacement.warnings)
        if not changes.recompile and same_program(replacement.definition, before):
            terms = terms._replace(definition=written)
    definition = decode(terms.definition)
    if definition.event and not before.event:
        _require_no_marks(history, await head_height(registry.rpc))
    least, most = definition.reward_min, definition.reward_max
    if changes.reward is not None:
        least = changes.reward
        most = max(most, least) if definition.at_basefee else least
        terms = terms._replace(definition=with_reward(terms.definition, least, most))
    if changes.added_budget and definition.runs:
        raise InvalidInput(
            "Only an automation with `runs: unlimited` has a budget. Raise `runs` in its file."
        )
    terms = terms._replace(
        duration=terms.duration + changes.extension, budget=terms.budget + changes.added_budget
    )

    fees = await registry.fees_of(present.id)
    if present.expires_at - present.created_at + terms.duration > fees.max_duration:
        raise InvalidInput(_too_long(fees))
    for_runs = max(0, definition.runs - present.runs) * most
    added = max(terms.budget, for_runs - present.budget)
    if (budget := present.budget + added) < least:
        warning = (
            f"A budget of {registry.tokens(budget)} cannot pay a reward of "
            f"{registry.tokens(least)}, so the automation will wait for --add-budget."
        )
        base = replace(base, warnings=(*base.warnings, warning))
    notes = guard_warnings(present.id, definition)
    if definition.guarded and not before.guarded:
        notes = ("This update also adds the guard that the automation was compiled without.",)
    base = replace(base, warnings=(*base.warnings, *notes))
    if is_paused(present.definition) if changes.paused is None else changes.paused:
        terms = terms._replace(definition=pause(terms.definition))
    if _changes_nothing(present, terms, value):
        return base
    only_once = changes.only_once or value or terms.funds  # `fund` limits what the calls spend.
    if only_once and terms.definition == present.definition:
        terms = terms._replace(definition=with_new_hash(terms.definition))
    fee = await registry.contract.read("quoteUpdate", present.id, terms.duration, added)
    terms = terms._replace(max_fee=fee)
    call = registry.contract.call("update", present.id, present.definition, terms)
    spends = _spends(registry, base, terms, added)
    base = replace(base, terms=terms, escrow=added)
    return replace(base, calls=(replace(call, value=value),), fee=fee, spends=spends)


def _require_no_marks(history: History, head: int) -> None:
    """Refuse a first `event` unless no log to come is marked as used, or can be before the update.

    Anyone can run a job that reads no log through the event trigger, and so mark any position.
    """
    present = history.job
    if marked := [run.log.block for run in history.runs if run.log and run.log.block > head]:
        raise InvalidInput(
            f"A keeper has marked a log of block {max(marked):,} as used by automation "
            f"{present.id}, which would miss it. For an `event`, create a new automation."
        )
    if not is_paused(present.definition):
        raise InvalidInput(
            f"Automation {present.id} must be paused while it is given an `event`, or a keeper "
            f"could mark its logs as used first. Run `piecework automation pause {present.id}`, "
            "repeat this, and then resume it."
        )


def _changes_nothing(present: AutomationState, terms: RegistryTerms, value: int) -> bool:
    """Return whether an update with these terms would leave the automation as it is."""
    adds = value or terms.duration or terms.budget or terms.funds or terms.compute_jobs
    # Decoded, since metadata may differ in its source record alone.
    same = terms.definition == present.definition and (
        decode(resume(terms.definition), terms.metadata)
        == decode(resume(present.definition), present.metadata)
    )
    return same and not adds


def growth(
    history: History, checked: CheckedJob, tasks: tuple[Draft, ...] = ()
) -> tuple[RegistryTerms, int]:
    """Return an update's terms, and the native currency to send with them.

    A file states totals since creation, so only what it adds to them is paid for.
    """
    present, compiled, funded = history.job, checked.compiled, funded_so_far(history)
    funds = tuple(
        (token, max(0, amount - funded[token]))
        for token, amount in compiled.funds
        if token not in funded or amount > funded[token]
    )
    escrowed = present.budget + sum(run.reward for run in history.runs)
    terms = RegistryTerms(
        compiled.definition,
        compiled.metadata,
        max(0, compiled.duration - (present.expires_at - present.created_at)),
        max(0, compiled.budget - escrowed),
        funds,
        tuple(task.job_id for task in tasks),
        0,
    )
    return terms, max(0, compiled.native - funded[ZERO_ADDRESS])


def _spends(
    registry: AutomationRegistry, plan: Plan, terms: RegistryTerms, escrow: int
) -> tuple[Spend, ...]:
    """Return what is pulled: the payment token by the registry, and any other by the account."""
    payment, address = registry.payment_token, registry.contract.address
    pulls = [(payment, address, terms.max_fee + escrow)]
    for token, amount in terms.funds:
        pulls.append((token, address if token == payment else plan.account or "", amount))
    return spends_of(pulls)


def _most(registry: AutomationRegistry, fee: int, max_fee: int) -> int:
    if fee > max_fee:
        raise AutomationRefused(
            f"The fees are {registry.tokens(fee)}, and you allow {registry.tokens(max_fee)}. "
            "Nothing was sent.",
            "FeeAboveMax",
        )
    return max_fee


def _too_long(fees: FeeSettings) -> str:
    return f"An automation lasts at most {format_duration(fees.max_duration)} from its creation."
