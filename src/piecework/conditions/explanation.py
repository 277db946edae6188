"""Descriptions of a job's schedule and conditions, clause by clause, with current values."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from piecework.conditions.definition import Definition
from piecework.conditions.encoding.bytecode import walk
from piecework.conditions.errors import Fault
from piecework.conditions.evaluator import Evaluator
from piecework.conditions.language.literals import format_duration, format_time
from piecework.conditions.program import Op, Term
from piecework.conditions.rendering import Renderer
from piecework.conditions.schedule import Cron, Schedule, bits
from piecework.conditions.values import Type, format_text, format_value


@dataclass(frozen=True)
class Clause:
    text: str
    holds: bool | None = None  # None if it cannot be computed
    error: str | None = None
    values: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Condition:
    title: str
    text: str
    clauses: tuple[Clause, ...]
    holds: bool | None = None
    error: str | None = None


def describe(definition: Definition) -> list[Condition]:
    """Return the conditions as text, without evaluating them."""
    text = Renderer(definition).text
    return [
        Condition(title, text(term), tuple(Clause(text(part)) for part in _clauses(term)))
        for title, term in _conditions(definition)
    ]


def explain(run: Evaluator) -> list[Condition]:
    """Return the conditions with every clause evaluated: no short circuit. Raises `Missing`."""
    renderer = Renderer(run.definition)
    return [
        Condition(
            title,
            renderer.text(term),
            tuple(
                Clause(renderer.text(part), *_verdict(run, part), _values(run, renderer, part))
                for part in _clauses(term)
            ),
            *_verdict(run, term),
        )
        for title, term in _conditions(run.definition)
    ]


def _conditions(definition: Definition) -> Iterator[tuple[str, Term]]:
    several = len(definition.executions) > 1
    for index, execution in enumerate(definition.executions):
        title = f"executions[{index}].when" if several else "when"
        yield title, execution.when or Term(Op.PUSH, (), 1)
    if definition.stop_when:
        yield "stop_when", definition.stop_when


def _clauses(term: Term) -> list[Term]:
    if term.op not in (Op.AND, Op.OR):
        return [term]
    return [part for arg in term.args for part in (_clauses(arg) if arg.op is term.op else [arg])]


def _verdict(run: Evaluator, term: Term) -> tuple[bool | None, str | None]:
    try:
        return bool(run.value(term)), None
    except Fault as fault:
        return None, str(fault)


def _values(run: Evaluator, renderer: Renderer, clause: Term) -> dict[str, str]:
    named = (term for term in walk(clause) if term.op in (Op.VAR, Op.READ, Op.ENV))
    values = {}
    for term in dict.fromkeys(reversed(list(named))):
        try:
            word, kind = run.value(term), renderer.type_of(term) or Type.UINT
        except Fault as fault:
            values[renderer.text(term)] = f"({fault.name})"
            continue
        text = run.text(word) if kind is Type.STRING else None
        values[renderer.text(term)] = format_text(text) if text else format_value(word, kind)
    return values


def describe_schedule(schedule: Schedule | None) -> str:
    if schedule is None:
        return "at any time"
    parts = [
        schedule.cron and f'cron "{_line(schedule.cron)}" {_zone(schedule)}',
        schedule.every and f"every {format_duration(schedule.every)}",
        schedule.start and f"from {format_time(schedule.start)}",
        schedule.window and f"within {format_duration(schedule.window)}",
    ]
    return ", ".join(part for part in parts if part) or "at any time"


def _zone(schedule: Schedule) -> str:
    offsets = sorted({offset for _, offset in schedule.offsets} or {0})
    return " or ".join(
        f"UTC{'-' if o < 0 else '+'}{abs(o) // 3_600:02}:{abs(o) // 60 % 60:02}" if o else "UTC"
        for o in offsets
    )


def _line(cron: Cron) -> str:
    return " ".join(
        [
            _field(cron.minutes, range(60), star=not cron.fixed_time),
            _field(cron.hours, range(24), star=not cron.fixed_time),
            _field(cron.days, range(1, 32), star=not cron.either_day),
            _field(cron.months, range(1, 13), star=True),
            _field(cron.weekdays, range(7), star=not cron.either_day),
        ]
    )


def _field(mask: int, every: range, *, star: bool) -> str:
    """Format a cron field. A star changes what some fields mean, so `star` must allow one."""
    chosen = [value for value in bits(mask, every.stop) if value in every]
    step = chosen[1] - chosen[0] if len(chosen) > 1 else 0
    if star and step and chosen == list(every[::step]):
        return "*" if step == 1 else f"*/{step}"
    if len(chosen) > 2 and chosen[-1] - chosen[0] == len(chosen) - 1:
        return f"{chosen[0]}-{chosen[-1]}"
    return ",".join(map(str, chosen))
