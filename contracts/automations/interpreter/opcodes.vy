# pragma version 0.4.3
"""
@title Opcodes
@notice The instructions of a program. Their ranges matter: the interpreter branches on them.
"""

MAX_STACK: constant(uint256) = 64

END: constant(uint256) = 0
PUSH: constant(uint256) = 1
TEXT: constant(uint256) = 2
VAR: constant(uint256) = 3
READ: constant(uint256) = 4
SAVED: constant(uint256) = 5
ENV: constant(uint256) = 6
JUMP: constant(uint256) = 7
UNLESS: constant(uint256) = 8
AND_: constant(uint256) = 9
OR_: constant(uint256) = 10
FIT: constant(uint256) = 11
SFIT: constant(uint256) = 12

# One operand
NOT_: constant(uint256) = 16
NEG: constant(uint256) = 17
ABS: constant(uint256) = 18
SCALE: constant(uint256) = 19
FLOOR: constant(uint256) = 20
CEIL: constant(uint256) = 21
TRUNC: constant(uint256) = 22
SQRT: constant(uint256) = 23
DSQRT: constant(uint256) = 24

# Comparisons
EQ: constant(uint256) = 32
NE: constant(uint256) = 33
LT: constant(uint256) = 34
LE: constant(uint256) = 35
GT: constant(uint256) = 36
GE: constant(uint256) = 37
MIN: constant(uint256) = 38
MAX: constant(uint256) = 39
SLT: constant(uint256) = 40
SLE: constant(uint256) = 41
SGT: constant(uint256) = 42
SGE: constant(uint256) = 43
SMIN: constant(uint256) = 44
SMAX: constant(uint256) = 45

# Arithmetic
ADD: constant(uint256) = 48
SUB: constant(uint256) = 49
MUL: constant(uint256) = 50
DIV: constant(uint256) = 51
MOD: constant(uint256) = 52
SADD: constant(uint256) = 53
SSUB: constant(uint256) = 54
SMUL: constant(uint256) = 55
SDIV: constant(uint256) = 56
SMOD: constant(uint256) = 57
DMUL: constant(uint256) = 58
DDIV: constant(uint256) = 59
RATIO: constant(uint256) = 60

# Strings
CONTAINS: constant(uint256) = 64
STARTS: constant(uint256) = 65
ENDS: constant(uint256) = 66
