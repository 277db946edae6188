# pragma version 0.4.3
"""
@title Resolvers
@notice Upkeeps and Gelato resolvers: a check that says whether to run, and with which bytes.
"""

from ...shared import errors
from .. import header
from .. import types
from . import machine
from . import request
from . import templates

uses: machine
uses: templates

UPKEEP: constant(uint256) = 1
INPUT_INDEX: constant(uint256) = 255
MAX_WORDS: constant(uint256) = types.MAX_RESOLVED_BYTES // 32

ASK: constant(bytes4) = method_id("ask(address,uint256,bytes)", output_type=bytes4)

# Each step hands on through these and not through memory, which every other job would pay for.
check: transient(DynArray[uint256, templates.CALL_WORDS])
answer: transient(Bytes[types.MAX_CHECK_BYTES])
resolved: transient(Bytes[types.MAX_RESOLVED_BYTES])
calldata: transient(Bytes[types.MAX_CALL_BYTES])


@internal
def resolve(resolver: uint256, off_chain: bool):
    """
    @notice Get the bytes from the check or from the keeper, or refuse the run.
    """
    if off_chain:
        self.take_from_keeper()
        return
    # kind 1, gas 4, program 2, template 2
    entry: uint256 = request.fetch(resolver) >> 184
    checker: machine.Result = machine.run((entry >> 16) & header.POINTER, machine.FOR_CHECK)
    errors.check(checker.fault)
    errors.require(checker.first >> 160 == 0, errors.OVERFLOW)
    self.prepare(entry & header.POINTER)
    self.ask(checker.first, (entry >> 32) & header.COUNT)
    self.take_from_answer()


@internal
def prepare(template: uint256):
    self.check = templates.for_call(template)


@internal
def ask(checker: uint256, limit: uint256):
    # The offset of `data` points past the array's own offset and count.
    offset: uint256 = 32 * 5
    request.require_gas(limit + 20_000)
    self.answer = raw_call(
        request.account(),
        abi_encode(checker, limit, offset, self.check, method_id=ASK),
        max_outsize=types.MAX_CHECK_BYTES,
    )


@internal
def take_from_answer():
    answer: Bytes[types.MAX_CHECK_BYTES] = self.answer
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
def build_call(resolver: uint256, template: uint256):
    """
    @notice Leave the calldata of the job's one call in `calldata`.
    @param template Holds the selector that the owner pinned.
    """
    selector: Bytes[4] = slice(convert(request.fetch(template + 2), bytes32), 0, 4)
    if request.fetch(resolver) >> 248 == UPKEEP:
        self.calldata = concat(selector, abi_encode(self.resolved))
        return
    errors.require(
        len(self.resolved) >= 4 and slice(self.resolved, 0, 4) == selector, errors.WRONG_SELECTOR
    )
    self.calldata = self.resolved
