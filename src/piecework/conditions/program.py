"""The interpreter's opcodes, and programs as trees of them."""

from enum import IntEnum
from typing import Any, NamedTuple

from piecework.protocol.ids import keccak

MAX_STACK = 64
MAX_TEXT = 512


class Op(IntEnum):
    END = 0x00
    PUSH = 0x01
    TEXT = 0x02
    VAR = 0x03
    READ = 0x04
    SAVED = 0x05
    ENV = 0x06
    JUMP = 0x07
    UNLESS = 0x08
    AND = 0x09
    OR = 0x0A
    FIT = 0x0B
    SFIT = 0x0C
    NOT = 0x10
    NEG = 0x11
    ABS = 0x12
    SCALE = 0x13
    FLOOR = 0x14
    CEIL = 0x15
    TRUNC = 0x16
    SQRT = 0x17
    DSQRT = 0x18
    EQ = 0x20
    NE = 0x21
    LT = 0x22
    LE = 0x23
    GT = 0x24
    GE = 0x25
    MIN = 0x26
    MAX = 0x27
    SLT = 0x28
    SLE = 0x29
    SGT = 0x2A
    SGE = 0x2B
    SMIN = 0x2C
    SMAX = 0x2D
    ADD = 0x30
    SUB = 0x31
    MUL = 0x32
    DIV = 0x33
    MOD = 0x34
    SADD = 0x35
    SSUB = 0x36
    SMUL = 0x37
    SDIV = 0x38
    SMOD = 0x39
    DMUL = 0x3A
    DDIV = 0x3B
    RATIO = 0x3C
    CONTAINS = 0x40
    STARTS = 0x41
    ENDS = 0x42


# In the order of ENV's operand.
ENVIRONMENT = ("now", "block", "runs", "owner", "account")


class Term(NamedTuple):
    """An instruction with the code that gives it its operands.

    UNLESS stands for a whole `a if test else b`, with the arguments (test, a, b).
    """

    op: Op
    args: tuple["Term", ...] = ()
    operand: Any = None  # bytes for TEXT, else a number or None


# One term for each word that the program leaves on the stack, first to last.
Program = tuple[Term, ...]


def folded(op: Op, args: Program) -> Term:
    """Join `args` with `op`, in order, as a balanced tree, so that a long chain stays shallow."""
    if len(args) == 1:
        return args[0]
    half = len(args) // 2
    return Term(op, (folded(op, args[:half]), folded(op, args[half:])))


def signed(word: int) -> int:
    return word - 2**256 if word >> 255 else word


def text_word(text: bytes) -> int:
    """Return a string's word: a short string inline, and a long one as its hash."""
    if len(text) < 32:
        return int.from_bytes(text.ljust(32, b"\0")) | len(text)
    return int.from_bytes(keccak(text)) | 0xFF


def short_text(word: int) -> bytes | None:
    length = word & 0xFF
    return word.to_bytes(32)[:length] if length < 32 else None
