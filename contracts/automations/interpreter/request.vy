# pragma version 0.4.3
"""
@title Request
@notice The interpreter's arguments, read where they lie in the calldata.
@dev Every entry point is called with `(Context, bytes definition, bytes inputs, uint256[]
     variables)` in the standard encoding. Declaring those would copy them into memory laid out for
     their bounds, which costs a small job thousands of gas. More words follow the definition, so
     a whole word can be read from any of its bytes.
"""

from ...shared import errors

# Where each argument is.
ID: constant(uint256) = 4
REVISION: constant(uint256) = 4 + 32
OWNER: constant(uint256) = 4 + 32 * 2
ACCOUNT: constant(uint256) = 4 + 32 * 3
KEEPER: constant(uint256) = 4 + 32 * 4
CREATED_AT: constant(uint256) = 4 + 32 * 5
LAST_RUN_AT: constant(uint256) = 4 + 32 * 6
RUNS: constant(uint256) = 4 + 32 * 7
DUE: constant(uint256) = 4 + 32 * 8
PROGRAM: constant(uint256) = 4 + 32 * 9
INPUTS_OFFSET: constant(uint256) = 4 + 32 * 11
VARIABLES_OFFSET: constant(uint256) = 4 + 32 * 12
DEFINITION: constant(uint256) = 4 + 32 * 14

MAX_INPUTS: constant(uint256) = 33


@internal
@view
def word(at: uint256) -> uint256:
    return convert(slice(msg.data, at, 32), uint256)


@internal
@view
def fetch(pointer: uint256) -> uint256:
    """
    @return The 32 bytes of the definition that start at `pointer`.
    """
    return convert(slice(msg.data, unsafe_add(DEFINITION, pointer), 32), uint256)


@internal
@view
def account() -> address:
    return convert(convert(slice(msg.data, ACCOUNT, 32), uint256), address)


@internal
@view
def variable_count() -> uint256:
    return self.word(4 + self.word(VARIABLES_OFFSET))


@internal
@view
def variable(index: uint256) -> uint256:
    return self.word(36 + self.word(VARIABLES_OFFSET) + 32 * index)


@internal
@view
def input(index: uint256) -> (uint256, uint256):
    """
    @return Where the body of the keeper's record `index` starts in the calldata, and its length.
    @dev A missing one refuses the run. As an error that can be caught, it would let a keeper end a
         job by leaving out what its updates need.
    """
    at: uint256 = 36 + self.word(INPUTS_OFFSET)
    end: uint256 = at + self.word(at - 32)
    for _: uint256 in range(MAX_INPUTS):
        record: uint256 = self.word(at)
        length: uint256 = (record >> 232) & 65535
        if at + 3 + length > end:
            break
        if record >> 248 == index:
            return at + 3, length
        at += 3 + length
    raw_revert(errors.as_bytes(errors.INPUT_REFUSED))


@internal
@view
def require_gas(limit: uint256):
    """
    @notice Give up unless a call can get all of `limit`, even from behind an account's proxy.
    @dev Each of the three calls on the way keeps back 1/64. The rest pays for the account's own
         work, and for sending coin to a new address.
    """
    if msg.gas < unsafe_add(unsafe_add(limit, limit >> 4), 60_000):
        raw_revert(errors.as_bytes(errors.RUN_ABORTED))
