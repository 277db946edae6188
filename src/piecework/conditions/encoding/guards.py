"""The guard: a check that the compiler adds to a job's first condition.

The registry ends a job whose update or `until` cannot be computed, and runs one whose `stop_when`
holds. An error in a condition only reverts the run, so the guard computes these there first.

A `Definition` holds the owner's own conditions. The encoder adds the guard, and the decoder takes
it out only if it is exactly the one built here, so what this module builds is part of the format.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from piecework.conditions.definition import MAX_DEFINITION, Definition, DefinitionTooLarge
from piecework.conditions.encoding.bytecode import walk
from piecework.conditions.program import ENVIRONMENT, Op, Term, folded

_ZERO, _ONE = Term(Op.PUSH, (), 0), Term(Op.PUSH, (), 1)
_ERROR = Term(Op.DIV, (_ZERO, _ZERO))
_RUNS = Term(Op.ENV, (), ENVIRONMENT.index("runs"))
_BRANCHES = frozenset({Op.AND, Op.OR, Op.UNLESS})
_NEVER_FAIL = frozenset(
    {Op.PUSH, Op.TEXT, Op.VAR, Op.ENV, Op.NOT, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC}
    | {op for op in Op if Op.EQ <= op <= Op.SMAX}
)


def guard_of(definition: Definition) -> Term | None:
    """Return a term that is false while `stop_when` holds, and fails where an outcome would.

    None if the job needs no guard. Raises `DefinitionTooLarge` if no definition could hold it.
    """
    checks = [Term(Op.NOT, (definition.stop_when,))] if definition.stop_when else []
    parts = (part for outcome in definition.outcomes for part in _of_outcome(definition, outcome))
    if unique := tuple(dict.fromkeys(parts)):
        # The cheapest way to compute them all and leave true.
        checks.append(Term(Op.GE, (folded(Op.MAX, unique), _ZERO)))
    return folded(Op.AND, tuple(checks)) if checks else None


def with_guard(definition: Definition) -> Definition:
    """Return the definition as the contract runs it, with its guard among its conditions."""
    guard = guard_of(definition) if definition.guarded else None
    if guard is None:
        return definition
    when = definition.executions[0].when
    if len(definition.executions) == 1:
        when = Term(Op.AND, (when, guard)) if when else guard
    else:
        # One copy serves them all: an error, unlike false, does not fall through to the next.
        when = Term(Op.UNLESS, (guard, when or _ONE, _ERROR))
    return _with_first_condition(definition, when, guarded=False)


def without_guard(definition: Definition) -> Definition:
    """Undo `with_guard`. A definition that does not hold its exact guard is returned as it is."""
    when = definition.executions[0].when if definition.executions else None
    if when is None:
        return definition
    for own in (None, *when.args[:2]):
        candidate = _with_first_condition(definition, own, guarded=True)
        try:
            if with_guard(candidate) == definition:
                return candidate
        except DefinitionTooLarge:
            break
    return definition


def _with_first_condition(
    definition: Definition, when: Term | None, *, guarded: bool
) -> Definition:
    first, *others = definition.executions
    return replace(definition, executions=(replace(first, when=when), *others), guarded=guarded)


def _of_outcome(definition: Definition, succeeded: bool) -> Iterator[Term]:
    """Yield the terms that can all be computed exactly when this outcome can."""
    updates = {
        Term(Op.VAR, (), index): update
        for index, variable in enumerate(definition.variables)
        if (update := variable.on_success if succeeded else variable.on_error)
    }
    for update in updates.values():
        yield from _fallible_parts(update)
    # `until` sees the updated variables and count. The arguments of its reads do not.
    after = updates | {_RUNS: Term(Op.ADD, (_RUNS, _ONE))}
    parts = _fallible_parts(definition.until) if definition.until else []
    sizes = {name: sum(1 for _ in walk(value)) for name, value in after.items()}
    if sum(1 if term.args else sizes.get(term, 1) for term in walk(*parts)) > MAX_DEFINITION:
        raise DefinitionTooLarge
    for part in parts:
        yield _substituted(part, after)


def _fallible_parts(term: Term) -> list[Term]:
    """Return the parts of `term` that must be computed to learn whether it has an error."""
    if term.op not in _NEVER_FAIL and term.op not in _BRANCHES:
        return [term]
    parts = [_fallible_parts(arg) for arg in term.args]
    if term.op in _BRANCHES and any(parts[1:]):
        return [term]  # An error in a branch counts only if that branch is taken.
    return [part for of_arg in parts for part in of_arg]


def _substituted(term: Term, values: Mapping[Term, Term]) -> Term:
    if not term.args:
        return values.get(term, term)
    return term._replace(args=tuple([_substituted(arg, values) for arg in term.args]))
