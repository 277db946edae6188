# pragma version 0.4.3
"""
@title Machine
@notice Runs a program. An expression's error is returned, and malformed code reverts.
"""

from ...shared import errors
from .. import header
from .. import types
from . import arithmetic
from . import opcodes
from . import outside
from . import reads
from . import request
from . import templates
from . import texts

uses: outside
uses: reads
uses: templates
uses: texts


# The first and the last word that a program leaves, beside those for its template.
struct Result:
    fault: bytes4
    first: uint256
    last: uint256


MAX_CALLS: constant(uint256) = 64

# No more than a run's gas could pay for.
MAX_STEPS: constant(uint256) = 100_000

# In `state`, bit i is set once read i has a value, and bit BROKEN + i once it has failed. Above
# those are two flags and the definition's pointer to its reads.
BROKEN: constant(uint256) = 32
AMONG_CALLS: constant(uint256) = 1 << 64
AFTER_RUN: constant(uint256) = 1 << 65
READ_TABLE: constant(uint256) = 128

# What a program is run for, from the low end: how many words come before its template's, 1 byte,
# and the read that it belongs to, 1 byte.
NO_READ: constant(uint256) = 255
FOR_VALUE: constant(uint256) = NO_READ << 8 | opcodes.MAX_STACK
FOR_CHECK: constant(uint256) = NO_READ << 8 | 1
FOR_CALL: constant(uint256) = NO_READ << 8 | 2

# Every entry point resets `state` and loads the variables, so no run sees another's.
state: transient(uint256)
read_values: transient(uint256[reads.MAX_READS])
variables: transient(uint256[types.MAX_VARIABLES])
saved: transient(uint256[MAX_CALLS])


@internal
def reset(first: uint256, variable_count: uint256):
    self.state = ((first >> header.READS) & header.POINTER) << READ_TABLE
    for i: uint256 in range(variable_count, bound=types.MAX_VARIABLES):
        self.variables[i] = request.variable(i)


@internal
def require_value(program: uint256) -> uint256:
    result: Result = self.run(program, FOR_VALUE)
    if result.fault != errors.OK:
        errors.check(result.fault)
    return result.last


@internal
def preload(wanted: uint256):
    """
    @notice Take each read whose bit is set, if it has not been tried. An error matters only on use.
    """
    for index: uint256 in range(reads.MAX_READS):
        if wanted >> index == 0:
            break
        state: uint256 = self.state
        if ((wanted & ~state & ~(state >> BROKEN)) >> index) & 1 == 1:
            read: uint256 = reads.entry(state >> READ_TABLE, index)
            if read >> reads.MODE != reads.OUTSIDE:
                program: uint256 = (read >> reads.PROGRAM) & header.POINTER
                # Or `until` would try its arguments again, on the updated variables.
                if self.run(program, read << 32 | index << 8 | 1).fault != errors.OK:
                    self.state |= 1 << BROKEN << index


@internal
def run(at: uint256, task: uint256) -> Result:
    """
    @param task One of the FOR_ constants. For a read: its entry << 32, its index << 8, and 1.
    @dev Vyper has no recursion. A read's program runs in this same loop, while `callers` holds the
         task that waits for it, with the place to go on in bits 16 to 31.
    """
    stack: DynArray[uint256, opcodes.MAX_STACK] = []
    callers: DynArray[uint256, reads.MAX_READS] = []
    result: uint256 = 0

    for _: uint256 in range(MAX_STEPS):
        code: uint256 = convert(slice(msg.data, unsafe_add(request.DEFINITION, at), 32), uint256)
        op: uint256 = code >> 248

        if op == opcodes.PUSH:
            size: uint256 = (code >> 240) & 255
            at = unsafe_add(at, 2)
            code = code << 16 if size <= 30 else request.fetch(at)
            stack.append(code >> unsafe_sub(256, size << 3))
            at = unsafe_add(at, size)

        elif op == opcodes.END:
            if len(stack) > task & 255:
                count: uint256 = unsafe_sub(len(stack), task & 255)
                for i: uint256 in range(count, bound=opcodes.MAX_STACK):
                    templates.holes[count - 1 - i] = stack.pop()
            if (task >> 8) & 255 == NO_READ:
                result = stack[0]
                return Result(fault=errors.OK, first=result, last=stack.pop())

            result = stack.pop()
            if result >> 160 != 0:
                return Result(fault=errors.OVERFLOW, first=0, last=0)
            ok: bool = False
            ok, result = reads.take(task >> 32, convert(result, address))
            if not ok:
                self.state |= 1 << BROKEN << ((task >> 8) & 255)
                return Result(fault=errors.READ_FAILED, first=0, last=0)
            self.keep((task >> 8) & 255, result)
            if len(callers) == 0:
                return empty(Result)
            stack.append(result)
            task = callers.pop()
            at = (task >> 16) & header.POINTER

        elif op >= opcodes.NOT_:
            at = unsafe_add(at, 1)
            b: uint256 = stack.pop()
            if op & 240 == opcodes.EQ:
                stack.append(arithmetic.compare(op, stack.pop(), b))
                continue
            fault: bytes4 = errors.OK
            if op < opcodes.EQ:
                fault, result = arithmetic.unary(op, b)
            elif op < opcodes.SADD:
                fault, result = arithmetic.unsigned(op, stack.pop(), b)
            elif op < opcodes.SMUL:
                fault, result = arithmetic.signed_sum(op, stack.pop(), b)
            elif op < opcodes.CONTAINS:
                fault, result = arithmetic.signed_product(op, stack.pop(), b)
            else:
                fault, result = texts.search(op, stack.pop(), b)
            if fault != errors.OK:
                return Result(fault=fault, first=0, last=0)
            stack.append(result)

        elif op == opcodes.READ:
            at = unsafe_add(at, 2)
            index: uint256 = (code >> 240) & 31
            state: uint256 = self.state
            read: uint256 = reads.entry(state >> READ_TABLE, index)
            if (
                state & AMONG_CALLS == 0
                or read & reads.FRESH == 0
                or read >> reads.MODE == reads.OUTSIDE
            ):
                if (state >> index) & 1 == 1:
                    stack.append(self.read_values[index])
                    continue
                if read >> reads.MODE == reads.OUTSIDE:
                    source: uint256 = (read >> reads.TEMPLATE) & header.POINTER
                    result = outside.take(index, source, (read >> 24) & 255)
                    self.keep(index, result)
                    stack.append(result)
                    continue
                if state & (AMONG_CALLS | 1 << BROKEN << index) != 0:
                    return Result(fault=errors.READ_FAILED, first=0, last=0)
            callers.append(task & ~(header.POINTER << 16) | at << 16)
            task = read << 32 | index << 8 | unsafe_add(len(stack), 1)
            at = (read >> reads.PROGRAM) & header.POINTER

        elif op >= opcodes.FIT:
            assert op <= opcodes.SFIT
            at += 2
            if not arithmetic.fits(op, (code >> 240) & 255, stack[len(stack) - 1]):
                return Result(fault=errors.OVERFLOW, first=0, last=0)
        elif op >= opcodes.JUMP:
            at += 3
            if op != opcodes.JUMP:
                top: uint256 = stack.pop()
                if (top != 0) != (op == opcodes.OR_):
                    continue
                if op != opcodes.UNLESS:
                    stack.append(top)
            at += (code >> 232) & 65535

        elif op == opcodes.TEXT:
            length: uint256 = (code >> 232) & 65535
            stack.append(texts.literal(request.DEFINITION + at + 3, length))
            at += 3 + length

        else:
            at += 2
            stack.append(self.named(op, (code >> 240) & 255))
    raise


@internal
def keep(index: uint256, result: uint256):
    self.state |= 1 << index
    self.read_values[index] = result


@internal
@view
def named(op: uint256, index: uint256) -> uint256:
    if op == opcodes.VAR:
        assert index < (request.fetch(0) >> header.VARIABLE_COUNT) & header.BYTE
        return self.variables[index]
    if op == opcodes.SAVED:
        assert self.state & AMONG_CALLS != 0
        return self.saved[index]
    if index < 2:
        return block.timestamp if index == 0 else block.number
    if index == 2:
        return request.word(request.RUNS) + convert(self.state & AFTER_RUN != 0, uint256)
    assert index < 5
    return request.word(request.OWNER if index == 3 else request.ACCOUNT)
