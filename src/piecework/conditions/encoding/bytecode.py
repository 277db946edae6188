"""The assembler and disassembler of programs, which are postfix bytecode.

The contract runs any code. Only code that forms a tree is disassembled, which is all that a
compiler makes, and which bounds the work that an untrusted program can cause.
"""

from collections.abc import Iterator, Sequence

from piecework.conditions.encoding.cursor import Cursor
from piecework.conditions.errors import BadDefinition
from piecework.conditions.program import ENVIRONMENT, MAX_STACK, MAX_TEXT, Op, Program, Term

# Through the arguments of reads too. It keeps the evaluator well inside Python's stack.
MAX_TREE_DEPTH = 150
_INDEXED = (Op.VAR, Op.READ, Op.SAVED, Op.ENV, Op.FIT, Op.SFIT)
_OPS = {op.value: op for op in Op}


def assemble(program: Program) -> bytes:
    return b"".join(map(_code, program)) + bytes([Op.END])


def _code(term: Term) -> bytes:
    op, args, operand = term
    parts = [_code(arg) for arg in args]
    if op in (Op.AND, Op.OR):
        return parts[0] + _skipping(op, parts[1])
    if op is Op.UNLESS:
        test, then, otherwise = parts
        return test + _skipping(op, then + _skipping(Op.JUMP, otherwise)[:3]) + otherwise
    if op is Op.PUSH:
        size = (operand.bit_length() + 7) // 8
        return bytes([op, size]) + int(operand).to_bytes(size)
    if op is Op.TEXT:
        return _skipping(op, operand)
    return b"".join(parts) + bytes([op, operand] if op in _INDEXED else [op])


def _skipping(op: Op, skipped: bytes) -> bytes:
    return bytes([op]) + len(skipped).to_bytes(2) + skipped


def disassemble(cursor: Cursor) -> Program:
    return tuple(_block(cursor, None, 0))


def _block(cursor: Cursor, end: int | None, depth: int) -> list[Term]:
    """Return the terms that the code up to `end`, or else up to END, leaves on the stack."""
    _require(depth <= MAX_TREE_DEPTH, "is nested too deep")
    stack: list[Term] = []
    while end is None or cursor.at < end:
        op = _OPS.get(cursor.number(1))
        if op is Op.END and end is None:
            return stack
        if op is None or op in (Op.END, Op.JUMP):
            raise BadDefinition("A program has an unknown or misplaced instruction.")
        taken = 0 if op < Op.JUMP else 1 if op < Op.EQ else 2
        _require(len(stack) >= taken, "takes from an empty stack")
        args = tuple(stack.pop() for _ in range(taken))[::-1]
        stack.append(_instruction(cursor, op, args, depth + 1))
    _require(cursor.at == end and len(stack) == 1, "has a branch that does not leave one word")
    return stack


def _instruction(cursor: Cursor, op: Op, args: tuple[Term, ...], depth: int) -> Term:
    if op in (Op.AND, Op.OR):
        return Term(op, (*args, *_block(cursor, cursor.number(2) + cursor.at, depth)))
    if op is Op.UNLESS:
        then = _block(cursor, cursor.number(2) + cursor.at - 3, depth)
        _require(cursor.number(1) == Op.JUMP, "has a branch with no alternative")
        return Term(op, (*args, *then, *_block(cursor, cursor.number(2) + cursor.at, depth)))
    if op is Op.PUSH:
        size = cursor.number(1)
        _require(size <= 32, "pushes more than a word")
        return Term(op, (), cursor.number(size))
    if op is Op.TEXT:
        size = cursor.number(2)
        _require(size <= MAX_TEXT, "has too long a string")
        return Term(op, (), cursor.take(size))
    operand = cursor.number(1) if op in _INDEXED else None
    _require(op is not Op.ENV or operand in range(len(ENVIRONMENT)), "names an unknown value")
    _require(op is not Op.SFIT or operand != 0, "fits a number into no bits")
    return Term(op, args, operand)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise BadDefinition(f"A program {otherwise}.")


def walk(*terms: Term) -> Iterator[Term]:
    pending = list(terms)
    while pending:
        yield (term := pending.pop())
        pending += term.args


class StackChecker:
    """Checks that programs fit the contract's stack, with the reads that they lead to."""

    def __init__(self, reads: Sequence[Program]):
        self._reads = reads
        self._known: dict[int, tuple[int, int]] = {}

    def check(self, program: Program) -> None:
        stack, _ = self._of_sequence(program, 0)
        _require(stack <= MAX_STACK, f"holds more than {MAX_STACK} values at once, the limit")

    def _of_sequence(self, terms: Program, level: int, *, held: bool = True) -> tuple[int, int]:
        stack, depth = 1, 0
        for position, term in enumerate(terms):
            its_stack, its_depth = self._of(term, level + 1)
            stack, depth = max(stack, its_stack + position * held), max(depth, its_depth + 1)
        return stack, depth

    def _of(self, term: Term, level: int) -> tuple[int, int]:
        """Return the stack size that `term` needs, and its depth. A cycle of reads is too deep."""
        too_deep = f"is nested more than {MAX_TREE_DEPTH} deep with its reads, the limit"
        _require(level <= MAX_TREE_DEPTH, too_deep)
        if term.op is not Op.READ:
            branches = term.op in (Op.AND, Op.OR, Op.UNLESS)
            return self._of_sequence(term.args, level, held=not branches)
        _require(term.operand < len(self._reads), "names an unknown read")
        if term.operand not in self._known:
            self._known[term.operand] = self._of_sequence(self._reads[term.operand], level)
        _require(level + self._known[term.operand][1] <= MAX_TREE_DEPTH, too_deep)
        return self._known[term.operand]
