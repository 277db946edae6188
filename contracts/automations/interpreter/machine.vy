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
uses: texts

MAX_CALLS: constant(uint256) = 64

# No more than a run's gas could pay for.
MAX_STEPS: constant(uint256) = 100_000

# In `known`, bit i is set once read i has a value, and bit BROKEN + i once it has failed.
BROKEN: constant(uint256) = 32
AMONG_CALLS: constant(uint256) = 1 << 64

NO_READ: constant(uint256) = max_value(uint256)

# Every entry point resets `known` and loads the variables, so no run sees another's.
known: transient(uint256)
read_values: transient(uint256[reads.MAX_READS])
variables: transient(uint256[types.MAX_VARIABLES])
saved: transient(uint256[MAX_CALLS])
runs: transient(uint256)


@internal
def reset(variable_count: uint256):
    self.known = 0
    self.runs = request.word(request.RUNS)
    for i: uint256 in range(variable_count, bound=types.MAX_VARIABLES):
        self.variables[i] = request.variable(i)


@internal
def value_of(program: uint256) -> (bytes4, uint256):
    error: bytes4 = errors.OK
    stack: DynArray[uint256, opcodes.MAX_STACK] = []
    error, stack = self.run(program, NO_READ)
    if error != errors.OK:
        return error, 0
    return errors.OK, stack.pop()


@internal
def require_value(program: uint256) -> uint256:
    error: bytes4 = errors.OK
    result: uint256 = 0
    error, result = self.value_of(program)
    errors.check(error)
    return result


@internal
def preload(wanted: uint256):
    """
    @notice Take each read whose bit is set, if it has not been tried. An error matters only on use.
    """
    for index: uint256 in range(reads.MAX_READS):
        if wanted >> index == 0:
            break
        tried: uint256 = self.known | self.known >> BROKEN
        if ((wanted & ~tried) >> index) & 1 == 1:
            read: uint256 = reads.entry(index)
            if read >> reads.MODE != reads.OUTSIDE:
                self.run((read >> reads.PROGRAM) & header.POINTER, index)


@internal
def run(at: uint256, reading: uint256) -> (bytes4, DynArray[uint256, opcodes.MAX_STACK]):
    """
    @param reading The read whose program starts at `at`, or NO_READ.
    @return An error, or the stack that the program leaves.
    @dev Vyper has no recursion. A read's program runs in this same loop, and `callers` holds where
         to go on afterwards, and for which read.
    """
    stack: DynArray[uint256, opcodes.MAX_STACK] = []
    callers: DynArray[uint256, 2 * reads.MAX_READS] = []
    error: bytes4 = errors.OK
    result: uint256 = 0

    for _: uint256 in range(MAX_STEPS):
        code: uint256 = request.fetch(at)
        op: uint256 = code >> 248
        operand: uint256 = (code >> 240) & 255

        if op == opcodes.PUSH:
            at = unsafe_add(at, 2)
            stack.append(request.fetch(at) >> unsafe_sub(256, operand << 3))
            at = unsafe_add(at, operand)

        elif op == opcodes.END:
            if reading == NO_READ:
                return errors.OK, stack
            read: uint256 = reads.entry(reading)
            holes: uint256 = 0
            if read >> reads.MODE != reads.BALANCE:
                holes = templates.hole_count((read >> reads.TEMPLATE) & header.POINTER)
            target: uint256 = stack[len(stack) - holes - 1]
            if target >> 160 != 0:
                return errors.OVERFLOW, []

            ok: bool = False
            ok, result = reads.take(read, convert(target, address), stack)
            if not ok:
                self.known |= 1 << (BROKEN + reading)
                return errors.READ_FAILED, []
            self.known |= 1 << reading
            self.read_values[reading] = result
            if len(callers) == 0:
                return errors.OK, []
            for i: uint256 in range(holes, bound=opcodes.MAX_STACK):
                stack.pop()
            stack[unsafe_sub(len(stack), 1)] = result
            at = callers.pop()
            reading = callers.pop()

        elif op == opcodes.READ:
            at = unsafe_add(at, 2)
            read: uint256 = reads.entry(operand)
            seen: uint256 = self.known
            again: bool = seen >= AMONG_CALLS and read & reads.FRESH != 0
            if (seen >> operand) & 1 == 1 and not again:
                stack.append(self.read_values[operand])
            elif read >> reads.MODE == reads.OUTSIDE:
                source: uint256 = (read >> reads.TEMPLATE) & header.POINTER
                result = outside.take(operand, source, (read >> 24) & 255)
                self.known |= 1 << operand
                self.read_values[operand] = result
                stack.append(result)
            elif again or (seen < AMONG_CALLS and (seen >> BROKEN >> operand) & 1 == 0):
                callers.append(reading)
                callers.append(at)
                reading = operand
                at = (read >> reads.PROGRAM) & header.POINTER
            else:
                return errors.READ_FAILED, []

        elif op >= opcodes.NOT_:
            at = unsafe_add(at, 1)
            b: uint256 = stack.pop()
            if op < opcodes.EQ:
                error, result = arithmetic.unary(op, b)
            elif op < opcodes.ADD:
                result = arithmetic.compare(op, stack.pop(), b)
            elif op < opcodes.SADD:
                error, result = arithmetic.unsigned(op, stack.pop(), b)
            elif op < opcodes.SMUL:
                error, result = arithmetic.signed_sum(op, stack.pop(), b)
            elif op < opcodes.CONTAINS:
                error, result = arithmetic.signed_product(op, stack.pop(), b)
            else:
                error, result = texts.search(op, stack.pop(), b)
            if error != errors.OK:
                return error, []
            stack.append(result)

        elif op >= opcodes.FIT:
            assert op <= opcodes.SFIT
            at += 2
            if not arithmetic.fits(op, operand, stack[len(stack) - 1]):
                return errors.OVERFLOW, []

        elif op >= opcodes.JUMP:
            at += 3
            skips: bool = True
            if op != opcodes.JUMP:
                top: uint256 = stack.pop()
                skips = (top != 0) == (op == opcodes.OR_)
                if skips and op != opcodes.UNLESS:
                    stack.append(top)
            if skips:
                at += (code >> 232) & 65535

        elif op == opcodes.TEXT:
            length: uint256 = (code >> 232) & 65535
            stack.append(texts.to_word(texts.from_calldata(request.DEFINITION + at + 3, length)))
            at += 3 + length

        else:
            at += 2
            stack.append(self.named(op, operand))
    raise


@internal
@view
def named(op: uint256, index: uint256) -> uint256:
    if op == opcodes.VAR:
        assert index < (request.fetch(0) >> header.VARIABLE_COUNT) & header.BYTE
        return self.variables[index]
    if op == opcodes.SAVED:
        assert self.known >= AMONG_CALLS
        return self.saved[index]
    environment: uint256[5] = [
        block.timestamp,
        block.number,
        self.runs,
        request.word(request.OWNER),
        request.word(request.ACCOUNT),
    ]
    return environment[index]
