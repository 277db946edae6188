"""The typed tree that an expression becomes, and the conversions between its types."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from piecework.conditions.language.literals import HEX, NUMBER, parse_bytes, parse_number
from piecework.conditions.source.document import quote
from piecework.conditions.values import MAX_INT, MAX_UINT, MIN_INT, ONE, Type, format_decimal
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import parse_address

MAX_TERMS = 500
MAX_DEPTH = 100


NUMERIC = (Type.UINT, Type.INT, Type.DECIMAL)


@dataclass(frozen=True, slots=True)
class Expr:
    """A typed expression: `op` applied to `args`."""

    op: str
    type: Type
    args: tuple["Expr", ...] = ()
    value: Any = None  # of a literal: a Fraction for a number, text for a string, else its word
    # Made of literals alone, so it may still take the type of whatever it meets.
    loose: bool = False
    terms: int = field(init=False, compare=False)
    depth: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        # Names are expanded where they are used, so a short file can describe a huge tree.
        object.__setattr__(self, "terms", 1 + sum(arg.terms for arg in self.args))
        object.__setattr__(self, "depth", 1 + max((arg.depth for arg in self.args), default=0))
        if self.terms > MAX_TERMS or self.depth > MAX_DEPTH:
            raise InvalidInput(
                f"The expression is past the limit of {MAX_TERMS} terms, nested {MAX_DEPTH} deep."
            )

    @property
    def is_literal(self) -> bool:
        return self.op == "literal"

    @property
    def word(self) -> int:
        """A literal's 256-bit word."""
        return int(self.value * (ONE if self.type is Type.DECIMAL else 1)) & MAX_UINT


TRUE = Expr("literal", Type.BOOL, value=1)
FALSE = Expr("literal", Type.BOOL, value=0)


def number(value: Fraction | int) -> Expr:
    natural = Type.DECIMAL if value.denominator != 1 else Type.INT if value < 0 else Type.UINT
    return Expr("literal", natural, value=Fraction(value), loose=True)


def string(text: str) -> Expr:
    return Expr("literal", Type.STRING, value=text, loose=True)


def address(text: str) -> Expr:
    return Expr("literal", Type.ADDRESS, value=int(parse_address(text), 16))


def constant(text: str) -> Expr:
    """Return a literal whose type is inferred from its text."""
    bare = text.strip()
    if bare.lower() in ("true", "false"):
        return TRUE if bare.lower() == "true" else FALSE
    if HEX.fullmatch(bare) and len(bare) == 42:
        return address(bare)
    if HEX.fullmatch(bare) and len(bare) == 66:
        return Expr("literal", Type.BYTES32, value=int(bare, 16), loose=True)
    if HEX.fullmatch(bare) or NUMBER.fullmatch(bare):
        return number(parse_number(bare))
    return string(text)


def fits(value: Fraction, kind: Type) -> bool:
    raw = value * ONE if kind is Type.DECIMAL else value
    least, most = (0, MAX_UINT) if kind is Type.UINT else (MIN_INT, MAX_INT)
    return raw.denominator == 1 and least <= raw <= most


def in_range(expr: Expr) -> Expr:
    """Check that a literal fits its type. An intermediate one need not, as in 2**256 - 1."""
    if expr.is_literal and expr.type in NUMERIC and not fits(expr.value, expr.type):
        if (expr.value * ONE).denominator != 1:
            raise InvalidInput("A decimal has at most 18 places.")
        shown = quote(format_decimal(int(expr.value * ONE)))
        raise InvalidInput(f"{shown} does not fit in {with_article(expr.type)} of 256 bits.")
    return expr


def convert(expr: Expr, wanted: Type) -> Expr:
    """Apply an implicit conversion: of a literal, and of an integer to a decimal."""
    if expr.type is wanted:
        return in_range(expr)
    if expr.is_literal and expr.loose:
        if expr.type is Type.STRING and wanted is Type.ADDRESS:
            return address(expr.value)
        if expr.type is Type.STRING and wanted is Type.BYTES32:
            return Expr("literal", wanted, value=int.from_bytes(parse_bytes(expr.value, 32)))
        if expr.type in (*NUMERIC, Type.BYTES32) and wanted in NUMERIC:
            return in_range(Expr("literal", wanted, value=Fraction(expr.value)))
    if expr.op == "sqrt" and wanted is Type.DECIMAL:  # or sqrt(2) > 1.4 would be false
        return Expr("sqrt", wanted, (convert(expr.args[0], wanted),))
    widens = wanted is Type.DECIMAL or (expr.loose and wanted is Type.INT)
    if expr.type in (Type.UINT, Type.INT) and widens:
        return Expr("convert", wanted, (expr,))
    raise InvalidInput(
        f"Expected {with_article(wanted)}, not {describe(expr)}.{_way_to(wanted, expr)}"
    )


def common_type(*exprs: Expr) -> Type:
    """Return the one type that all of `exprs` can take."""
    firm = {expr.type for expr in exprs if not expr.loose}
    every = {expr.type for expr in exprs}
    if Type.DECIMAL in every and firm <= set(NUMERIC):
        return Type.DECIMAL
    if firm == {Type.UINT, Type.INT}:
        raise InvalidInput("This mixes a uint with an int. Convert one with int() or uint().")
    if firm == {Type.UINT} and Type.INT in every:
        raise InvalidInput("A uint is never negative. Convert it with int() first.")
    if len(firm) > 1:
        raise InvalidInput(f"This mixes {' with '.join(map(with_article, sorted(firm)))}.")
    return firm.pop() if firm else min(every, key=(Type.INT, *Type).index)


def _way_to(wanted: Type, expr: Expr) -> str:
    found = expr.type
    if wanted is Type.ADDRESS and expr.is_literal:
        return " An address is 0x and 40 hex digits."
    if found is Type.DECIMAL and wanted in NUMERIC:
        return " Round it with floor() or ceil(), or divide with //."
    if found in NUMERIC and wanted in NUMERIC:
        return f" Convert it with {wanted}()."
    return " Compare it with something." if wanted is Type.BOOL else ""


def with_article(kind: Type) -> str:
    return f"{'an' if kind in (Type.INT, Type.ADDRESS) else 'a'} {kind}"


def describe(expr: Expr) -> str:
    if expr.is_literal and expr.type is Type.STRING:
        return f"the string {quote(expr.value)}"
    return with_article(expr.type)
