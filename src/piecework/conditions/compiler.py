"""The compiler: from a parsed job and facts about the chain to the registry's arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from piecework.conditions import check_gas, triggering, warnings
from piecework.conditions.compute_calls import SealedOrder, posting_calls
from piecework.conditions.definition import (
    MAX_CALLS,
    MAX_ESCROW,
    MAX_GAS,
    MAX_METADATA,
    CompiledCall,
    Definition,
    DefinitionTooLarge,
    Execution,
    Metadata,
    Pick,
    Resolver,
    ResolverKind,
    Variable,
)
from piecework.conditions.encoding.decoder import decode
from piecework.conditions.encoding.encoder import encode
from piecework.conditions.encoding.guards import guard_of, with_guard
from piecework.conditions.encoding.metadata import encode_metadata
from piecework.conditions.errors import BadDefinition, JobFileError
from piecework.conditions.job import (
    NATIVE,
    Calldata,
    CallSpec,
    ExecutionSpec,
    Job,
    StateSpec,
    TimingSpec,
)
from piecework.conditions.language.cron import offsets_of
from piecework.conditions.language.types import number
from piecework.conditions.lowering import Lowering
from piecework.conditions.schedule import Schedule
from piecework.protocol.ids import keccak
from piecework.protocol.money import NATIVE_DECIMALS, format_amount

DEFAULT_GAS = 500_000
# For calls with no work to measure. Some targets stop early when gas is short, and still succeed.
IDLE_GAS = 3_000_000
RESOLVER_GAS = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What the compiler needs from the chain and the node. It does no I/O itself."""

    now: int
    decimals: int
    """The payment token's decimals."""
    token_decimals: Mapping[str, int] = field(default_factory=dict)
    """The decimals of every other token in `job.fund`."""
    usdc: str = ""
    job_registry: str = ""
    event_trigger: str | None = None
    estimate: int = 0
    """The gas that the calls use today, if that is known."""
    orders: Sequence[SealedOrder] = ()
    """One for each of `job.computes`."""
    resolver_off_chain: bool = False
    """The check succeeds only when `tx.origin` is zero."""
    resolver_selector: bytes | None = None
    """The selector that a Gelato checker returns today, for a job that does not state it."""
    previous: Definition | None = None
    """The definition that an update replaces."""
    offsets: tuple[tuple[int, int], ...] | None = None
    """The time zone table that an update keeps."""
    idle: bool = False
    """Some call has no work to do today, so `estimate` says little about a real run."""

    @property
    def default_gas(self) -> int:
        """The gas for the calls of a job that states none, if a run has room for it."""
        return max(IDLE_GAS if self.idle else DEFAULT_GAS, 3 * self.estimate)


@dataclass(frozen=True)
class Compiled:
    """An encoded definition, and the amounts that creating it takes."""

    definition: bytes
    metadata: bytes
    duration: int
    budget: int  # zero unless the runs are unlimited
    escrow: int
    native: int
    funds: tuple[tuple[str, int], ...]  # a token that is only swept has the amount zero
    warnings: tuple[str, ...]


def compile_job(job: Job, facts: Facts) -> Compiled:
    """Compile a job, or raise `JobFileError` at the key that is wrong."""
    definition, about_guard = _guarded(_definition(triggering.gated(job), facts), job, facts)
    metadata = encode_metadata(definition)
    if len(metadata) > MAX_METADATA:
        raise job.place_of("description").error(
            "The name, description, labels, errors, URLs and names of variables are over their "
            f"size limit of {MAX_METADATA:,} bytes in all."
        )
    budget = job.budget.atomic(facts.decimals) if job.budget else 0
    if job.budget and budget < definition.reward_min:
        raise job.budget.place.error("The budget cannot pay the reward of even one run.")
    escrow = budget or definition.runs * definition.reward_max
    if escrow > MAX_ESCROW:
        raise job.place_of("runs").error("The rewards add up to more than a job can escrow.")
    funds = dict.fromkeys(job.sweep, 0) | _funded(job, facts)
    found = job.warnings + about_guard + warnings.about_failures(job, definition)
    if facts.previous is None:
        found += warnings.about_due_times(job, definition.schedule, facts.now)
    return Compiled(
        definition=encode(definition),
        metadata=metadata,
        duration=job.duration,
        budget=budget,
        escrow=escrow,
        native=funds.pop(NATIVE, 0),
        funds=tuple(funds.items()),
        warnings=found,
    )


def _definition(job: Job, facts: Facts) -> Definition:
    reward_max = job.reward.max.atomic(facts.decimals)
    if reward_max > MAX_ESCROW:
        raise job.reward.max.place.error("The reward is too large. Write it in whole tokens.")
    event = triggering.filter_of(job, facts.event_trigger)
    lowering = Lowering(job, facts.job_registry, event)
    variables = tuple(_variable(state, lowering) for state in job.state)
    variables += (triggering.since(job, event),) if event else ()
    resolver = _resolver(job, facts, lowering)
    executions = tuple(_execution(e, job, facts, lowering, resolver) for e in job.executions)
    until = lowering.optional(job.until, job.place_of("until"))
    early = check_gas.preload_for_until(until, lowering.reads)
    executions = tuple(replace(e, preload=e.preload | early) for e in executions)
    stop_when = lowering.optional(job.stop_when, job.place_of("stop_when"))
    signature = str(job.event.declared) if job.event else ""
    calls = (call for each in job.executions for call in each.calls if isinstance(call, CallSpec))
    functions = tuple(dict.fromkeys(call.signature for call in calls if call.signature))
    return Definition(
        retry=_retries(job, facts.previous),
        off_chain=resolver is not None and facts.resolver_off_chain,
        max_failures=job.max_failures,
        runs=job.runs or 0,
        gas=0,
        check_gas=0,
        reward_min=job.reward.min.atomic(facts.decimals),
        reward_max=reward_max,
        at_basefee=job.reward.at_basefee,
        keepers=job.keepers,
        schedule=_schedule(job.timing, facts),
        variables=variables,
        reads=tuple(lowering.reads),
        executions=executions,
        until=until,
        stop_when=stop_when,
        resolver=resolver,
        metadata=Metadata(job.name, job.description, job.labels, signature, job.errors, functions),
        event=event,
    )


def _retries(job: Job, previous: Definition | None) -> bool:
    """Return whether a failing run reverts unpaid, rather than being paid and counted."""
    if job.retry is not None:
        return job.retry
    # Anyone can cause a log that makes a call fail, whoever the keepers are.
    if job.event and not (previous and previous.event):
        return True
    # Anyone who may run a job can make its call fail for one transaction, and take the reward.
    return previous.retry if previous else not job.keepers


def _variable(state: StateSpec, lowering: Lowering) -> Variable:
    return Variable(
        key=keccak(f"{state.name}:{state.type}".encode())[:8],
        start=lowering.term(state.start, state.place),
        on_success=lowering.optional(state.on_success, state.place),
        on_error=lowering.optional(state.on_error, state.place),
        name=state.name,
        type=state.type,
    )


def _resolver(job: Job, facts: Facts, lowering: Lowering) -> Resolver | None:
    if (source := job.resolver) is None:
        return None
    if facts.resolver_off_chain and not job.keepers:
        raise source.place.error(
            "This check works only in a simulation, so whoever runs the job chooses its data. "
            "List those whom you trust with that in `keepers`."
        )
    kind = ResolverKind.UPKEEP if source.upkeep else ResolverKind.GELATO
    check = lowering.filled((source.checker,), source.check, source.place)
    return Resolver(kind, source.gas or RESOLVER_GAS, *check)


def _execution(
    source: ExecutionSpec,
    job: Job,
    facts: Facts,
    lowering: Lowering,
    resolver: Resolver | None,
) -> Execution:
    when = lowering.optional(source.when, source.place)
    steps = _steps(source, job, facts)
    if len(steps) > MAX_CALLS:
        cause = f"More than {MAX_CALLS} calls, which is the limit. A compute job takes three."
        raise steps[MAX_CALLS].place.error(cause)
    lowering.saved = {step.save: index for index, step in enumerate(steps) if step.save}
    calls = tuple(
        CompiledCall(
            *lowering.filled((step.to, step.value), step.data, step.place),
            pick=step.result.pick if step.result else Pick(),
            expect=lowering.optional(step.expect, step.place),
        )
        for step in steps
    )
    preload = check_gas.preload_for_calls(check_gas.call_terms(calls, resolver), lowering.reads)
    return Execution(when, preload, calls)


def _steps(source: ExecutionSpec, job: Job, facts: Facts) -> list[CallSpec]:
    if resolver := job.resolver:
        if (selector := resolver.selector or facts.resolver_selector) is None:
            raise resolver.place.error(
                "The checker does not say today which function it will call. Name it, like "
                "`selector: harvest(uint256)`."
            )
        return [CallSpec(resolver.target, number(0), Calldata(selector), resolver.place)]
    orders = dict(zip(job.computes, facts.orders, strict=True))
    steps: list[CallSpec] = []
    escrow = 0
    for call in source.calls:
        if isinstance(call, CallSpec):
            steps.append(call)
            continue
        steps += posting_calls(orders[call], facts.usdc, facts.job_registry, call.place)
        escrow += orders[call].max_escrow
        if escrow > _funded(job, facts).get(facts.usdc, 0):
            raise job.place_of("fund").error(
                f"The compute job may cost {format_amount(escrow, facts.decimals)}. Fund at least "
                f"that much of the payment token, {facts.usdc}."
            )
    return steps


def _funded(job: Job, facts: Facts) -> dict[str, int]:
    decimals = {NATIVE: NATIVE_DECIMALS, facts.usdc: facts.decimals, **facts.token_decimals}
    return {fund.token: fund.amount.atomic(decimals[fund.token]) for fund in job.fund}


def _schedule(timing: TimingSpec, facts: Facts) -> Schedule | None:
    start = facts.now + timing.delay if timing.delay else timing.start or 0
    if not (start or timing.every or timing.cron):
        return None
    offsets: tuple[tuple[int, int], ...] = ()
    if timing.cron:
        offsets = offsets_of(timing.zone, facts.now) if facts.offsets is None else facts.offsets
    schedule = Schedule(start, timing.every or 0, timing.window or 0, timing.cron, offsets)
    if not (timing.cron and facts.previous):
        return schedule
    # A new cron line must not make a time that has already passed due.
    before = facts.previous.schedule or Schedule()
    same_offset = before.offset_at(facts.now) == schedule.offset_at(facts.now)
    same = same_offset and before.cron == timing.cron
    return replace(schedule, start=max(start, min(before.start, facts.now) if same else facts.now))


def _guarded(definition: Definition, job: Job, facts: Facts) -> tuple[Definition, tuple[str, ...]]:
    """Return the definition with its gas and its guard. One that had none may stay without."""
    plain = _with_gas(definition, job, facts)
    try:
        if guard_of(definition) is None:
            return plain, ()
        guarded = _with_gas(replace(definition, guarded=True), job, facts)
        decode(encode(guarded))  # Checks the limits on the stack and on nesting.
    except (DefinitionTooLarge, JobFileError, BadDefinition):
        warning = job.place_of("").error(
            "The job is too near the limits on size, nesting or gas to hold its guard. Without "
            "it, the job can run while `stop_when` holds, and whoever makes an update or `until` "
            "fail can end it. Shorten those, state a lower `gas`, or split the job."
        )
        if job.event or facts.previous is None or facts.previous.guarded:
            raise warning from None
        return plain, (str(warning),)
    return guarded, ()


def _with_gas(definition: Definition, job: Job, facts: Facts) -> Definition:
    try:
        size = len(encode(definition))
    except DefinitionTooLarge as error:
        raise job.place_of("calls").error(str(error)) from None
    overhead = check_gas.gas_overhead(with_guard(definition), size)
    room = (MAX_GAS - overhead) * 16 // 17
    least = job.gas or max(DEFAULT_GAS, facts.estimate)
    if least > room:
        raise job.place_of("gas").error(
            f"A run is limited to {MAX_GAS:,} gas. This job's checks and reads may take "
            f"{overhead:,}, which leaves {max(0, room):,} for calls that need {least:,}. Lower "
            "`gas`, give the reads a lower `gas`, or split the job."
        )
    gas = job.gas or min(room, facts.default_gas)
    return replace(definition, gas=gas, check_gas=overhead + gas // 16)
