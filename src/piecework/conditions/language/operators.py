"""The typing rules of operators and built-in functions."""

import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from piecework.conditions.language.types import (
    NUMERIC,
    Expr,
    common_type,
    convert,
    describe,
    fits,
    in_range,
    number,
)
from piecework.conditions.source.document import quote
from piecework.conditions.values import Type
from piecework.protocol.errors import InvalidInput
from piecework.protocol.jobs import State

_EXACT: dict[str, Callable[[Fraction, Fraction], Fraction | int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_MAX_POWER_BITS = 600


def arithmetic(op: str, left: Expr, right: Expr) -> Expr:
    left, right = _numeric(left, op), _numeric(right, op)
    if op == "**":
        return _power(left, right)
    if folded := _fold(op, left, right):
        return folded
    kind = common_type(left, right)
    args = (convert(left, kind), convert(right, kind))
    return Expr(op, Type.DECIMAL if op == "/" else kind, args, loose=left.loose and right.loose)


def _fold(op: str, left: Expr, right: Expr) -> Expr | None:
    """Fold integer constants. An overflow or a zero divisor is left to fail on chain."""
    if op not in _EXACT or not (_is_whole(left) and _is_whole(right)):
        return None
    if op in ("//", "%") and not right.value:
        return None
    result = number(_EXACT[op](left.value, right.value))
    return result if fits(result.value, result.type) else None


def _is_whole(expr: Expr) -> bool:
    return expr.is_literal and expr.loose and expr.type is not Type.DECIMAL


def _power(base: Expr, exponent: Expr) -> Expr:
    if not (_is_whole(base) and _is_whole(exponent) and exponent.value >= 0):
        raise InvalidInput("** takes whole constants only, as in 10**18.")
    if int(base.value).bit_length() * exponent.value > _MAX_POWER_BITS:
        raise InvalidInput("This power does not fit in 256 bits.")
    return number(int(base.value) ** int(exponent.value))


def negate(operand: Expr) -> Expr:
    operand = _numeric(operand, "-")
    if operand.is_literal and operand.loose:
        return number(-operand.value)
    if operand.type is Type.UINT and not operand.loose:
        raise InvalidInput("A uint is never negative. Convert it with int() first.")
    kind = Type.DECIMAL if operand.type is Type.DECIMAL else Type.INT
    return Expr("-", kind, (convert(number(0), kind), convert(operand, kind)))


def compare(op: str, left: Expr, right: Expr) -> Expr:
    if op == "not in":
        return invert(compare("in", left, right))
    if op == "in":
        return on_strings(op, left, right)
    if op in ("==", "!="):
        left, right = _named_state(left, right), _named_state(right, left)
    else:
        left, right = _numeric(left, op), _numeric(right, op)
    kind = common_type(left, right)
    return Expr(op, Type.BOOL, (convert(left, kind), convert(right, kind)))


def _named_state(expr: Expr, other: Expr) -> Expr:
    if (other.op, other.value) != ("job", "state") or (expr.op, expr.type) != ("literal", "string"):
        return expr
    if expr.value.upper() not in State.__members__:
        names = ", ".join(state.name.lower() for state in State)
        raise InvalidInput(f"{quote(expr.value)} is not a compute job's state: {names}.")
    return number(State[expr.value.upper()])


def on_strings(op: str, left: Expr, right: Expr) -> Expr:
    return Expr(op, Type.BOOL, (convert(left, Type.STRING), convert(right, Type.STRING)))


def invert(operand: Expr) -> Expr:
    return Expr("not", Type.BOOL, (convert(operand, Type.BOOL),))


def connect(op: str, operands: list[Expr]) -> Expr:
    checked = tuple(convert(operand, Type.BOOL) for operand in operands)
    return checked[0] if len(checked) == 1 else Expr(op, Type.BOOL, checked)


def choose(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    kind = common_type(then, otherwise)
    args = (convert(test, Type.BOOL), convert(then, kind), convert(otherwise, kind))
    return Expr("if", kind, args, loose=then.loose and otherwise.loose)


def extreme(op: str, operands: list[Expr]) -> Expr:
    if len(operands) < 2:
        raise InvalidInput(f"{op}() takes two or more values.")
    operands = [_numeric(operand, f"{op}()") for operand in operands]
    kind = common_type(*operands)
    result, *rest = (convert(operand, kind) for operand in operands)
    for operand in rest:
        result = Expr(op, kind, (result, operand))
    return replace(result, loose=all(operand.loose for operand in operands))


def cast(wanted: Type, operand: Expr) -> Expr:
    """Apply uint(), int() or decimal(). A value out of range is an error when the job runs."""
    operand = _numeric(operand, f"{wanted}()")
    if operand.is_literal and fits(operand.value, wanted):
        return Expr("literal", wanted, value=operand.value)
    if (wanted, operand.op) == (Type.DECIMAL, "sqrt"):
        return convert(operand, wanted)
    if operand.type is wanted:
        return replace(in_range(operand), loose=False)
    return Expr("convert", wanted, (in_range(operand),))


def rounded(op: str, operand: Expr) -> Expr:
    """Apply floor() or ceil(). The result is a uint where the operand cannot be negative."""
    operand = in_range(_numeric(operand, f"{op}()"))
    if (op, operand.op) == ("ceil", "sqrt"):
        operand = convert(operand, Type.DECIMAL)
    if operand.type is not Type.DECIMAL:
        return operand
    result = Expr(op, Type.INT, (operand,))
    # Loose, so that it still meets an int without a conversion.
    return Expr("convert", Type.UINT, (result,), loose=True) if _never_negative(operand) else result


def _never_negative(expr: Expr) -> bool:
    if expr.type is Type.UINT or expr.op in ("abs", "sqrt"):
        return True
    if expr.is_literal:
        return bool(expr.value >= 0)
    keeps_sign = expr.op in ("+", "*", "/", "//", "%", "min", "max", "convert", "floor", "ceil")
    return keeps_sign and all(map(_never_negative, expr.args))


def absolute(operand: Expr) -> Expr:
    operand = in_range(_numeric(operand, "abs()"))
    if operand.is_literal and operand.loose:
        return number(abs(operand.value))
    return operand if operand.type is Type.UINT else Expr("abs", operand.type, (operand,))


def root(operand: Expr) -> Expr:
    operand = in_range(_numeric(operand, "sqrt()"))
    return Expr("sqrt", operand.type, (operand,), loose=operand.loose)


def _numeric(expr: Expr, op: str) -> Expr:
    if expr.type is Type.BYTES32 and expr.is_literal and expr.loose:
        return number(expr.value)
    if expr.type not in NUMERIC:
        raise InvalidInput(f"{op} takes numbers, not {describe(expr)}.")
    return expr
