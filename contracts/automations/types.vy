# pragma version 0.4.3
"""
@title Types
@notice The limits, and what the registry, the interpreter and the accounts say to each other.
"""

MAX_DEFINITION_BYTES: constant(uint256) = 8_192
MAX_METADATA_BYTES: constant(uint256) = 8_192
MAX_INPUT_BYTES: constant(uint256) = 4_608
MAX_CALL_BYTES: constant(uint256) = 4_096
MAX_READ_BYTES: constant(uint256) = 1_024
MAX_ANSWER_BYTES: constant(uint256) = 1_024
MAX_REASON_BYTES: constant(uint256) = 256
MAX_VARIABLES: constant(uint256) = 16
MAX_HOLDINGS: constant(uint256) = 8

# A resolver's bytes, and the (bool, bytes) that holds them.
MAX_RESOLVED_BYTES: constant(uint256) = 4_000
MAX_CHECK_BYTES: constant(uint256) = 96 + MAX_RESOLVED_BYTES

# The interpreter answers a run with (uint256 outcome, uint256[] variables, bytes reason). These
# are the distances of the outcome's fields, a byte each, from its low end. A successful run of a
# job without variables or `until` answers with the outcome alone.
EXECUTION: constant(uint256) = 0
FAILED_CALL: constant(uint256) = 8
ENDING: constant(uint256) = 16
MAX_OUTCOME_BYTES: constant(uint256) = 32 * (5 + MAX_VARIABLES) + MAX_REASON_BYTES

# The endings: what a run means for its job, beyond its own success.
GOES_ON: constant(uint256) = 0
UNTIL_HOLDS: constant(uint256) = 1
UNCOMPUTABLE: constant(uint256) = 2

# An account answers `perform` with a word, and then the start of the call's own answer. The word
# is the gas that is left, or this if the call failed.
CALL_FAILED: constant(uint256) = max_value(uint256)
MAX_REPORT_BYTES: constant(uint256) = 32 + MAX_ANSWER_BYTES


struct Context:
    id: uint256
    revision: uint256
    owner: address
    account: address
    keeper: address
    createdAt: uint256
    lastRunAt: uint256
    runs: uint256
    due: uint256
    # For `evaluate`, the program's pointer. For `start`, a bit for each variable that is kept.
    program: uint256
