"""Decides an automation's health, for every command, route and metric that shows it. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from piecework.automation import lines
from piecework.automation.diagnosis import LogReview
from piecework.automation.holdings import Shortfall
from piecework.automation.pausing import is_paused, resume
from piecework.automation.revert_reasons import reason_in
from piecework.automation.state import (
    END_REASONS,
    AutomationState,
    AutomationStatus,
    EndCause,
    RunRecord,
)
from piecework.automation.verdicts import format_time
from piecework.chain.abi.events import Event
from piecework.chain.tx.costs import WEI_PER_ETH, format_native
from piecework.conditions import (
    BadDefinition,
    Definition,
    decode,
    decode_metadata,
    due_time,
    next_due,
)
from piecework.protocol.money import format_amount

DEFAULT_COIN_PRICE = 3_000
# An automation is expiring in the last tenth of its life, but for no longer than this.
_LONGEST_NOTICE = 7 * 86_400


class HealthState(StrEnum):
    """The states, from the best to the worst. An automation has the worst that applies."""

    OK = "ok"
    PAUSED = "paused"
    EXPIRING = "expiring"
    LATE = "late"
    UNDERFUNDED = "underfunded"
    FAILING = "failing"


HEALTHY = (HealthState.OK, HealthState.PAUSED)


class Health(NamedTuple):
    state: HealthState
    cause: str
    """A clause with no capital and no full stop."""


class TokenPrices(NamedTuple):
    decimals: int
    """The payment token's."""
    coin_price: int | None = None
    """The native currency's price, in atomic units, if somebody stated it."""


class Recent(NamedTuple):
    """What an automation's logs tell beside its state."""

    last_run: RunRecord | None = None
    defined_at: int = 0
    funded: tuple[str, ...] = ()
    """The tokens that `fund` has moved into its account. Zero is the native currency."""

    @classmethod
    def of(cls, events: Sequence[Event], last_run: RunRecord | None) -> "Recent":
        """Take it from the automation's events, of which `Defined` and `Funded` suffice."""
        defined_at = max((each.timestamp for each in events if each.name == "Defined"), default=0)
        moved = (each.args for each in events if each.name == "Funded")
        return cls(last_run, defined_at, tuple({a["token"]: None for a in moved if a["amount"]}))


@dataclass(frozen=True, slots=True)
class Observation:
    """What simulating an automation shows, and its logs cannot."""

    reason: str = ""
    """What it waits for."""
    failure: str | None = None
    """Why a run that is due reverts, or why its condition cannot be computed."""
    stop_holds: bool = False
    base_fee: int = 0
    due_by_outside: bool = False
    """A run is due by outside values, whose past cannot be looked up."""
    ready_at: int | None = None
    """A time well before now when it could already have run, if it can still."""
    gas_cost: int = 0
    """The wei that such a run would cost its keeper."""
    log: LogReview | None = None
    """The log that such a run would use."""
    shortfall: Shortfall | None = None


def health_of(
    job: AutomationState, recent: Recent, seen: Observation | None, now: int, prices: TokenPrices
) -> Health | None:
    """Return the health. With no observation it is None, unless the logs alone show a fault."""
    if job.status_at(now) is not AutomationStatus.PENDING:
        return _ended(job, recent)
    try:
        definition = decode(resume(job.definition), job.metadata)
    except BadDefinition as error:
        return Health(HealthState.FAILING, lines.unreadable(error))
    if is_paused(job.definition):
        if _is_near_expiry(job, now):
            return Health(HealthState.EXPIRING, f"it is paused, and {_expiry(job)}")
        return Health(HealthState.PAUSED, "its owner paused it")
    faults = _faults(job, definition, recent, seen or Observation(), now, prices)
    return next(faults, None if seen is None else Health(HealthState.OK, seen.reason))


def is_unconditional(definition: Definition) -> bool:
    """Return whether it should run at every due time."""
    return definition.resolver is None and any(each.when is None for each in definition.executions)


def _ended(job: AutomationState, recent: Recent) -> Health:
    if not job.ended or job.cause is EndCause.EVICTED:
        return Health(HealthState.EXPIRING, f"it expired at {format_time(job.expires_at)}")
    cause = f"it has ended: {END_REASONS[job.cause.name.lower()]}"
    if job.status is AutomationStatus.FAILED or job.cause is EndCause.UPDATE_NOT_COMPUTED:
        return Health(HealthState.FAILING, cause + _last_failure(job, recent))
    if job.status is AutomationStatus.EXECUTED and job.failures:
        cause += f", and {_failed_runs(job)}"
        return Health(HealthState.FAILING, cause + _last_failure(job, recent))
    return Health(HealthState.OK, cause)


def _faults(
    job: AutomationState,
    definition: Definition,
    recent: Recent,
    seen: Observation,
    now: int,
    prices: TokenPrices,
) -> Iterator[Health]:
    """Yield what is wrong with a pending automation, the worst first."""
    if seen.stop_holds:  # It will not run again, so nothing else matters.
        yield Health(HealthState.EXPIRING, "its `stop_when` holds, so anyone may end it")

    lacking = f"; {seen.shortfall}" if seen.shortfall else ""
    if job.failures:
        cause = f"{_failed_runs(job)}, and {definition.max_failures} in a row end it"
        yield Health(HealthState.FAILING, cause + _last_failure(job, recent) + lacking)
    if seen.failure:
        yield Health(HealthState.FAILING, seen.failure + lacking)

    reward = definition.reward_at(seen.base_fee)
    if job.budget < reward:
        left, needed = (format_amount(each, prices.decimals) for each in (job.budget, reward))
        cause = f"its budget of {left} cannot pay a reward of {needed}"
        yield Health(HealthState.UNDERFUNDED, cause)
    if seen.shortfall:
        yield Health(HealthState.UNDERFUNDED, str(seen.shortfall))

    if seen.ready_at is not None and seen.ready_at >= recent.defined_at:
        yield _not_taken(seen.ready_at, seen, reward, prices)
    if missed := _missed_due_time(job, definition, recent, now):
        yield Health(HealthState.LATE, f"it missed the run that was due at {format_time(missed)}")

    if _runs_out_of_time(job, definition, now):
        yield Health(HealthState.EXPIRING, f"{_expiry(job)}, before it is due again")
    if _is_near_expiry(job, now):
        yield Health(HealthState.EXPIRING, _expiry(job))


def _failed_runs(job: AutomationState) -> str:
    return "its last run failed" if job.failures == 1 else f"its last {job.failures} runs failed"


def _last_failure(job: AutomationState, recent: Recent) -> str:
    run = recent.last_run
    if run is None or run.failed_call is None:
        return ""
    reason = reason_in(run.revert_data, decode_metadata(job.metadata).errors)
    return f" (call {run.failed_call + 1}: {reason})"


def _not_taken(ready_at: int, seen: Observation, reward: int, prices: TokenPrices) -> Health:
    """Judge a job that is ready and has not run.

    A reward below the gas is a fault only now, since some keepers run jobs at a loss.
    """
    cause = f"it was ready by {format_time(ready_at)}, and no keeper has run it"
    if review := seen.log:
        emitted = format_time(review.log.time)
        cause = f"no keeper has run it on the log of {emitted}, in transaction {review.tx_hash}"
        cause += "" if review.gas_cost else f": {review.reason}"
    if (too_low := reward_below_gas(reward, seen.gas_cost, prices)) is None:
        return Health(HealthState.LATE, cause)
    state = HealthState.UNDERFUNDED if prices.coin_price else HealthState.LATE
    return Health(state, f"{cause}; {too_low}")


def reward_below_gas(reward: int, gas_cost: int, prices: TokenPrices) -> str | None:
    """Return a clause with the figures, if a reward does not cover `gas_cost` wei."""
    price = prices.coin_price or DEFAULT_COIN_PRICE * 10**prices.decimals
    cost = -(-gas_cost * price // WEI_PER_ETH)
    if reward >= cost:
        return None
    pays, costs, coin = (format_amount(each, prices.decimals) for each in (reward, cost, price))
    return (
        f"its reward of {pays} is below the gas, which costs {costs} ({format_native(gas_cost)} "
        f"of the native currency at {'a' if prices.coin_price else 'an assumed'} price of {coin})"
    )


def _missed_due_time(
    job: AutomationState, definition: Definition, recent: Recent, now: int
) -> int | None:
    """Return the last due time whose window closed unused, if no run has come since."""
    schedule = definition.schedule
    if schedule is None or not schedule.window or not is_unconditional(definition):
        return None
    closed = now - schedule.window - 1
    due = due_time(replace(schedule, window=0), job.created_at, job.last_run_at, closed)
    return due if due and due > job.last_run_at and due >= recent.defined_at else None


def _runs_out_of_time(job: AutomationState, definition: Definition, now: int) -> bool:
    clocks = (definition.schedule, job.created_at, job.last_run_at, now)
    if due_time(*clocks) is not None:
        return False
    upcoming = next_due(*clocks)
    return upcoming is None or upcoming > job.expires_at


def _is_near_expiry(job: AutomationState, now: int) -> bool:
    return job.expires_at - now <= min((job.expires_at - job.created_at) // 10, _LONGEST_NOTICE)


def _expiry(job: AutomationState) -> str:
    return f"it expires at {format_time(job.expires_at)}"
