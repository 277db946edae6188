# pragma version 0.4.3
"""
@title Arithmetic
@notice The operations on numbers. Each returns an error or an exact result, and never reverts on
        its operands, because an error in a variable's update must be caught.
@dev Signed operations work on a sign and a magnitude, so that no edge of the range is special.
"""

from ...shared import errors
from . import opcodes

ONE: constant(uint256) = 10**18
SIGN: constant(uint256) = 1 << 255


@internal
@pure
def unary(op: uint256, b: uint256) -> (bytes4, uint256):
    if op == opcodes.NOT_:
        return errors.OK, convert(b == 0, uint256)
    if op == opcodes.SQRT:
        return errors.OK, self.root(b)

    negative: bool = b >= SIGN
    size: uint256 = self.magnitude(b)
    if op == opcodes.NEG:
        return self.signed(not negative, size)
    if op == opcodes.ABS:
        return self.signed(False, size)
    if op == opcodes.SCALE or op == opcodes.DSQRT:
        if size > max_value(uint256) // ONE or (negative and op == opcodes.DSQRT):
            return errors.OVERFLOW, 0
        size *= ONE
        return self.signed(negative, size if op == opcodes.SCALE else self.root(size))

    assert op <= opcodes.TRUNC
    if op == (opcodes.FLOOR if negative else opcodes.CEIL):
        size += ONE - 1
    return self.signed(negative, size // ONE)


@internal
@pure
def fits(op: uint256, bits: uint256, b: uint256) -> bool:
    if op == opcodes.FIT:
        return b >> bits == 0
    return unsafe_add(b, 1 << (bits - 1)) >> bits == 0


@internal
@pure
def compare(op: uint256, a: uint256, b: uint256) -> uint256:
    if op <= opcodes.NE:
        return convert((a == b) == (op == opcodes.EQ), uint256)
    # Flipping the sign bits puts signed numbers in unsigned order.
    flip: uint256 = 0
    if op >= opcodes.SLT:
        flip = SIGN
        op = unsafe_sub(op, opcodes.SLT - opcodes.LT)
    less: bool = a ^ flip < b ^ flip
    if op == opcodes.LT:
        return convert(less, uint256)
    if op == opcodes.GE:
        return convert(not less, uint256)
    if op == opcodes.LE:
        return convert(less or a == b, uint256)
    if op == opcodes.GT:
        return convert(not less and a != b, uint256)
    assert op <= opcodes.MAX
    return a if less == (op == opcodes.MIN) else b


@internal
@pure
def unsigned(op: uint256, a: uint256, b: uint256) -> (bytes4, uint256):
    if op == opcodes.ADD:
        return errors.OVERFLOW if b > ~a else errors.OK, unsafe_add(a, b)
    if op == opcodes.SUB:
        return errors.OVERFLOW if b > a else errors.OK, unsafe_sub(a, b)
    if op == opcodes.MUL:
        product: uint256 = unsafe_mul(a, b)
        return errors.OVERFLOW if a != 0 and product // a != b else errors.OK, product
    if b == 0:
        return errors.DIVISION_BY_ZERO, 0
    return errors.OK, a // b if op == opcodes.DIV else a % b


@internal
@pure
def signed_sum(op: uint256, a: uint256, b: uint256) -> (bytes4, uint256):
    result: uint256 = unsafe_add(a, b) if op == opcodes.SADD else unsafe_sub(a, b)
    pull: uint256 = b if op == opcodes.SADD else ~b
    # It has wrapped if both terms pull one way and the result points the other.
    return errors.OVERFLOW if (a ^ result) & (pull ^ result) >= SIGN else errors.OK, result


@internal
@pure
def signed_product(op: uint256, a: uint256, b: uint256) -> (bytes4, uint256):
    assert op <= opcodes.RATIO
    if b == 0 and op != opcodes.SMUL and op != opcodes.DMUL:
        return errors.DIVISION_BY_ZERO, 0
    if op == opcodes.RATIO:
        return self.signed(False, self.mul_div(a, ONE, b))

    negative: bool = a ^ b >= SIGN
    x: uint256 = self.magnitude(a)
    y: uint256 = self.magnitude(b)
    if op == opcodes.SMUL:
        return self.signed(negative, self.mul_div(x, y, 1))
    if op == opcodes.DMUL:
        return self.signed(negative, self.mul_div(x, y, ONE))
    if op == opcodes.DDIV:
        return self.signed(negative, self.mul_div(x, ONE, y))

    rest: uint256 = x % y
    rounds_away: bool = negative and rest != 0
    if op == opcodes.SDIV:
        return self.signed(negative, x // y + convert(rounds_away, uint256))
    return self.signed(b >= SIGN, y - rest if rounds_away else rest)


@internal
@pure
def magnitude(number: uint256) -> uint256:
    return unsafe_sub(0, number) if number >= SIGN else number


@internal
@pure
def signed(negative: bool, size: uint256) -> (bytes4, uint256):
    if size > (SIGN if negative else SIGN - 1):
        return errors.OVERFLOW, 0
    return errors.OK, unsafe_sub(0, size) if negative else size


@internal
@pure
def root(number: uint256) -> uint256:
    return isqrt(number)


@internal
@pure
def mul_div(x: uint256, y: uint256, divisor: uint256) -> uint256:
    """
    @return `x * y // divisor` from the product's 512 bits, or the largest word if it is more.
    """
    low: uint256 = unsafe_mul(x, y)
    folded: uint256 = uint256_mulmod(x, y, max_value(uint256))
    high: uint256 = unsafe_sub(unsafe_sub(folded, low), convert(folded < low, uint256))
    if high == 0:
        return low // divisor
    if high >= divisor:
        return max_value(uint256)
    # Without its remainder the product divides exactly. Shift out the divisor's factors of two;
    # what is left is odd, so dividing by it is multiplying by its inverse modulo 2**256.
    rest: uint256 = uint256_mulmod(x, y, divisor)
    high -= convert(rest > low, uint256)
    twos: uint256 = divisor & unsafe_sub(0, divisor)
    carried: uint256 = unsafe_mul(high, unsafe_add(unsafe_sub(0, twos) // twos, 1))
    odd: uint256 = divisor // twos

    # An odd number is its own inverse in the low 3 bits, and each Newton step doubles that.
    inverse: uint256 = odd
    for _: uint256 in range(7):
        inverse = unsafe_mul(inverse, unsafe_sub(2, unsafe_mul(odd, inverse)))
    return unsafe_mul((unsafe_sub(low, rest) // twos) | carried, inverse)
