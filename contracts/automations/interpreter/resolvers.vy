# pragma version 0.4.3
"""
@title Resolvers
@notice Upkeeps and Gelato resolvers: a check that says whether to run, and with which bytes.
"""

from ...shared import errors
from .. import header
from .. import types
from . import machine
from . import opcodes
from . import request
from . import templates

uses: machine

UPKEEP: constant(uint256) = 1
INPUT_INDEX: constant(uint256) = 255
MAX_WORDS: constant(uint256) = types.MAX_RESOLVED_BYTES // 32

# The calldata of the job's one call. Kept out of memory, which every other job would pay for.
calldata: transient(Bytes[types.MAX_CALL_BYTES])
resolved: transient(Bytes[types.MAX_RESOLVED_BYTES])


@internal
def resolve(resolver: uint256, off_chain: bool):
    """
    @notice Get the bytes from the check or from the keeper, or refuse the run.
    """
    if off_chain:
        self.take_from_keeper()
        return

    entry: uint256 = request.fetch(resolver)
    error: bytes4 = errors.OK
    stack: DynArray[uint256, opcodes.MAX_STACK] = []
    error, stack = machine.run((entry >> 200) & header.POINTER, machine.NO_READ)
    errors.check(error)
    errors.require(stack[0] >> 160 == 0, errors.OVERFLOW)
    self.calldata = templates.fill((entry >> 184) & header.POINTER, stack)
    self.ask(convert(stack[0], address), (entry >> 216) & header.COUNT)


@internal
def ask(checker: address, limit: uint256):
    request.require_gas(limit + 20_000)
    answer: Bytes[types.MAX_CHECK_BYTES] = raw_call(
        request.account(),
        abi_encode(checker, limit, self.calldata, method_id=method_id("ask(address,uint256,bytes)")),
        max_outsize=types.MAX_CHECK_BYTES,
    )

    size: uint256 = len(answer)
    errors.require(size >= 96, errors.CHECK_FAILED)
    ready: uint256 = extract32(answer, 0, output_type=uint256)
    errors.require(ready != 0, errors.CONDITION_FALSE)
    at: uint256 = extract32(answer, 32, output_type=uint256)
    errors.require(ready == 1 and at <= size - 32, errors.CHECK_FAILED)
    length: uint256 = extract32(answer, at, output_type=uint256)
    errors.require(length <= min(size - at - 32, types.MAX_RESOLVED_BYTES), errors.CHECK_FAILED)
    self.resolved = convert(slice(answer, at + 32, length), Bytes[types.MAX_RESOLVED_BYTES])


@internal
def take_from_keeper():
    at: uint256 = 0
    length: uint256 = 0
    at, length = request.input(INPUT_INDEX)
    errors.require(length <= types.MAX_RESOLVED_BYTES, errors.INPUT_REFUSED)

    words: DynArray[uint256, MAX_WORDS] = []
    for i: uint256 in range((length + 31) // 32, bound=MAX_WORDS):
        words.append(request.word(at + 32 * i))
    self.resolved = convert(slice(abi_encode(words), 64, length), Bytes[types.MAX_RESOLVED_BYTES])


@internal
@view
def calldata_for(resolver: uint256, template: uint256) -> Bytes[types.MAX_CALL_BYTES]:
    """
    @param template Holds the selector that the owner pinned.
    """
    selector: Bytes[4] = slice(convert(request.fetch(template + 2), bytes32), 0, 4)
    if request.fetch(resolver) >> 248 == UPKEEP:
        return concat(selector, abi_encode(self.resolved))
    errors.require(
        len(self.resolved) >= 4 and slice(self.resolved, 0, 4) == selector, errors.WRONG_SELECTOR
    )
    return self.resolved
