"""A run's gas overhead, by the contracts' formula, and the reads that it preloads."""

from collections.abc import Sequence
from functools import cache

from piecework.conditions.definition import CompiledCall, Definition, Mode, Read, Resolver
from piecework.conditions.encoding.bytecode import walk
from piecework.conditions.program import ENVIRONMENT, Op, Term

_INSTRUCTION_GAS = 3_000
_SEARCH_GAS = {Op.CONTAINS: 400_000, Op.STARTS: 40_000, Op.ENDS: 40_000}


def call_terms(calls: Sequence[CompiledCall], resolver: Resolver | None) -> list[Term]:
    """Return the terms that are evaluated between an execution's calls."""
    terms = [term for call in calls for term in (*call.program, call.expect) if term]
    return [*terms, *(resolver.program if resolver else ())]


def preload_for_calls(terms: Sequence[Term], reads: Sequence[Read]) -> int:
    """Return a bitmask of the reads that must be made before the first call."""
    kept = (i for i in _reachable(terms, reads) if not reads[i].fresh)
    return sum(1 << index for index in kept if reads[index].mode is not Mode.OUTSIDE)


def preload_for_until(until: Term | None, reads: Sequence[Read]) -> int:
    """Return a bitmask of the reads in `until` whose arguments must not see updated variables."""
    runs = Term(Op.ENV, (), ENVIRONMENT.index("runs"))
    return sum(
        1 << index
        for index in _reachable([until] if until else [], reads)
        if any(term.op is Op.VAR or term == runs for term in walk(*reads[index].program))
    )


def gas_overhead(definition: Definition, size: int) -> int:
    """Return a definition's `check_gas`, without its share of the calls' gas: a sixteenth."""
    reads, resolver = definition.reads, definition.resolver
    called = [call_terms(execution.calls, resolver) for execution in definition.executions]
    others = [
        *(execution.when for execution in definition.executions),
        *(t for v in definition.variables for t in (v.start, v.on_success, v.on_error)),
        *(definition.until, definition.until, definition.stop_when),  # once for each outcome
    ]
    terms = [*filter(None, others), *(term for terms in called for term in terms)]

    def once(index: int) -> int:
        return reads[index].gas * 17 // 16 + 30_000 + _of_instructions(reads[index].program)

    @cache
    def again(index: int) -> int:
        return once(index) + fresh_uses(reads[index].program) if reads[index].fresh else 0

    def fresh_uses(terms: Sequence[Term]) -> int:
        return sum(again(index) for index in _used(terms))

    return (
        350_000
        + 300 * size
        + 60_000 * max(len(execution.calls) for execution in definition.executions)
        + sum(map(once, _reachable(terms, reads)))
        + max(map(fresh_uses, called))
        + (resolver.gas * 17 // 16 + 100_000 if resolver else 0)
        + _of_instructions(terms)
    )


def _of_instructions(terms: Sequence[Term]) -> int:
    return sum(_SEARCH_GAS.get(term.op, _INSTRUCTION_GAS) for term in walk(*terms))


def _used(terms: Sequence[Term]) -> list[int]:
    return [term.operand for term in walk(*terms) if term.op is Op.READ]


def _reachable(terms: Sequence[Term], reads: Sequence[Read]) -> set[int]:
    found: set[int] = set()
    pending = _used(terms)
    while pending:
        if (index := pending.pop()) not in found:
            found.add(index)
            pending += _used(reads[index].program)
    return found
