# pragma version 0.4.3
"""
@title Header
@notice The fields of a definition's first word. Each constant is a field's distance in bits from
        the word's low end: `first >> KEEPERS & POINTER` is the pointer to the keepers.
"""

SIZE: constant(uint256) = 64
CURRENT_VERSION: constant(uint256) = 1

BYTE: constant(uint256) = 2**8 - 1
POINTER: constant(uint256) = 2**16 - 1
COUNT: constant(uint256) = 2**32 - 1

VERSION: constant(uint256) = 248
MAX_FAILURES: constant(uint256) = 232
VARIABLE_COUNT: constant(uint256) = 224
RUNS: constant(uint256) = 192
GAS: constant(uint256) = 160
CHECK_GAS: constant(uint256) = 128
KEEPERS: constant(uint256) = 112
SCHEDULE: constant(uint256) = 96
VARIABLES: constant(uint256) = 80
READS: constant(uint256) = 64
EXECUTIONS: constant(uint256) = 48
UNTIL: constant(uint256) = 32
STOP_WHEN: constant(uint256) = 16
RESOLVER: constant(uint256) = 0

# The flags, as masks of the whole word.
RETRY: constant(uint256) = 1 << 240
OFF_CHAIN: constant(uint256) = 2 << 240

VARIABLE_SIZE: constant(uint256) = 14
