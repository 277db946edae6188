# pragma version 0.4.3
"""
@title Types
@notice The limits, and what the registry, the interpreter and the accounts say to each other.
"""

MAX_DEFINITION_BYTES: constant(uint256) = 8_192
MAX_METADATA_BYTES: constant(uint256) = 8_192
MAX_INPUT_BYTES: constant(uint256) = 4_608
MAX_CALL_BYTES: constant(uint256) = 4_096
MAX_ANSWER_BYTES: constant(uint256) = 1_024
MAX_REASON_BYTES: constant(uint256) = 256
MAX_VARIABLES: constant(uint256) = 16
MAX_HOLDINGS: constant(uint256) = 8

# A resolver's bytes, and the (bool, bytes) that holds them.
MAX_RESOLVED_BYTES: constant(uint256) = 4_000
MAX_CHECK_BYTES: constant(uint256) = 96 + MAX_RESOLVED_BYTES

# What a run means for its job, beyond its own success.
GOES_ON: constant(uint256) = 0
UNTIL_HOLDS: constant(uint256) = 1
UNCOMPUTABLE: constant(uint256) = 2

# Reverting is how the interpreter undoes a failed run. This selector marks the data as an Outcome.
UNDONE: constant(bytes4) = method_id("Undone()", output_type=bytes4)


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


struct Outcome:
    execution: uint256
    ending: uint256
    failed_call: uint256
    variables: DynArray[uint256, MAX_VARIABLES]
    reason: Bytes[MAX_REASON_BYTES]


MAX_OUTCOME_BYTES: constant(uint256) = 4 + 32 * (8 + MAX_VARIABLES) + MAX_REASON_BYTES
