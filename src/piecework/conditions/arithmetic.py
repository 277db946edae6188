"""The interpreter's operators, as functions of 256-bit words."""

import operator
from collections.abc import Callable
from math import isqrt

from piecework.conditions.errors import Fault
from piecework.conditions.program import Op, signed
from piecework.conditions.values import MAX_INT, MAX_UINT, MIN_INT, ONE


def _overflow() -> Fault:
    return Fault("Overflow", "a result does not fit its type, such as a uint below zero")


def _uint(value: int) -> int:
    if not 0 <= value <= MAX_UINT:
        raise _overflow()
    return value


def _int(value: int) -> int:
    if not MIN_INT <= value <= MAX_INT:
        raise _overflow()
    return value & MAX_UINT


def _divisor(value: int) -> int:
    if not value:
        raise Fault("DivisionByZero", "a division by zero")
    return value


def _toward_zero(a: int, b: int) -> int:
    return abs(a) // abs(_divisor(b)) * (1 if (a < 0) == (b < 0) else -1)


def fit(word: int, bits: int) -> int:
    if word >> bits:
        raise _overflow()
    return word


def signed_fit(word: int, bits: int) -> int:
    if signed(word) >> bits - 1 not in (0, -1):
        raise _overflow()
    return word


UNARY: dict[Op, Callable[[int], int]] = {
    Op.NOT: lambda b: int(not b),
    Op.NEG: lambda b: _int(-signed(b)),
    Op.ABS: lambda b: _int(abs(signed(b))),
    Op.SCALE: lambda b: _int(signed(b) * ONE),
    Op.FLOOR: lambda b: _int(signed(b) // ONE),
    Op.CEIL: lambda b: _int(-(-signed(b) // ONE)),
    Op.TRUNC: lambda b: _int(_toward_zero(signed(b), ONE)),
    Op.SQRT: isqrt,
    Op.DSQRT: lambda b: isqrt(_uint(signed(b) * ONE)),
}

BINARY: dict[Op, Callable[[int, int], int]] = {
    Op.MIN: min,
    Op.MAX: max,
    Op.SMIN: lambda a, b: min(a, b, key=signed),
    Op.SMAX: lambda a, b: max(a, b, key=signed),
    Op.ADD: lambda a, b: _uint(a + b),
    Op.SUB: lambda a, b: _uint(a - b),
    Op.MUL: lambda a, b: _uint(a * b),
    Op.DIV: lambda a, b: a // _divisor(b),
    Op.MOD: lambda a, b: a % _divisor(b),
    Op.SADD: lambda a, b: _int(signed(a) + signed(b)),
    Op.SSUB: lambda a, b: _int(signed(a) - signed(b)),
    Op.SMUL: lambda a, b: _int(signed(a) * signed(b)),
    Op.SDIV: lambda a, b: _int(signed(a) // _divisor(signed(b))),
    Op.SMOD: lambda a, b: _int(signed(a) % _divisor(signed(b))),
    Op.DMUL: lambda a, b: _int(_toward_zero(signed(a) * signed(b), ONE)),
    Op.DDIV: lambda a, b: _int(_toward_zero(signed(a) * ONE, signed(b))),
    Op.RATIO: lambda a, b: _int(a * ONE // _divisor(b)),
}

# Each with whether it takes its operands as signed.
COMPARISONS: dict[Op, tuple[Callable[[int, int], bool], bool]] = {
    Op.EQ: (operator.eq, False),
    Op.NE: (operator.ne, False),
    Op.LT: (operator.lt, False),
    Op.LE: (operator.le, False),
    Op.GT: (operator.gt, False),
    Op.GE: (operator.ge, False),
    Op.SLT: (operator.lt, True),
    Op.SLE: (operator.le, True),
    Op.SGT: (operator.gt, True),
    Op.SGE: (operator.ge, True),
}

ON_TEXT: dict[Op, Callable[[bytes, bytes], bool]] = {
    Op.CONTAINS: lambda a, b: a in b,
    Op.STARTS: bytes.startswith,
    Op.ENDS: bytes.endswith,
}
