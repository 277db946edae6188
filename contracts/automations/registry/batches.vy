# pragma version 0.4.3
"""
@title Batches
@notice Many of a keeper's calls in one. Each line is a delegate call to the registry itself, so it
        does exactly what it would do alone, and a refusal undoes only that line.
@dev The lines are packed, because an array of them would be laid out in memory at its full bound.
"""

from ...shared import errors
from . import earnings

uses: earnings


struct Verdict:
    refusal: bytes4
    failed: bool
    gasUsed: uint256
    earned: uint256


event LineSkipped:
    index: indexed(uint256)
    reason: bytes4


MAX_LINES: constant(uint256) = 64
MAX_BYTES: constant(uint256) = 32_768
VERDICT_BYTES: constant(uint256) = 4 * 32

EXECUTE: constant(bytes4) = method_id(
    "execute(uint256,uint256,bytes,uint256,bytes)", output_type=bytes4
)
STOP: constant(bytes4) = method_id("stop(uint256,uint256,bytes,bytes)", output_type=bytes4)
EVICT: constant(bytes4) = method_id("evict(uint256)", output_type=bytes4)
SWEEP: constant(bytes4) = method_id("sweep(uint256)", output_type=bytes4)


@external
def executeMany(lines: Bytes[MAX_BYTES]) -> DynArray[bytes4, MAX_LINES]:
    """
    @notice Apply each line in turn, skipping those that are refused.
    @param lines For each, a length of two bytes and a call of `execute`, `stop`, `evict` or `sweep`.
    @return For each line zero, or its refusal.
    """
    refusals: DynArray[bytes4, MAX_LINES] = []
    at: uint256 = 0
    for index: uint256 in range(MAX_LINES):
        if at == len(lines):
            break
        length: uint256 = self.length_of(slice(lines, at, 6))
        applied: bool = False
        reason: Bytes[4] = b""
        applied, reason = raw_call(
            self,
            slice(lines, at + 2, length),
            max_outsize=4,
            is_delegate_call=True,
            revert_on_failure=False,
        )
        refusals.append(errors.OK if applied else self.refusal_in(reason))
        if not applied:
            log LineSkipped(index=index, reason=refusals[index])
        at += 2 + length
    errors.require(at == len(lines), errors.MALFORMED_BATCH)
    return refusals


@external
def checkMany(lines: Bytes[MAX_BYTES]) -> DynArray[Verdict, MAX_LINES]:
    """
    @notice What each line would do if it were sent alone now. It changes nothing.
    """
    verdicts: DynArray[Verdict, MAX_LINES] = []
    at: uint256 = 0
    for _: uint256 in range(MAX_LINES):
        if at == len(lines):
            break
        length: uint256 = self.length_of(slice(lines, at, 6))
        returned: bool = False
        verdict: Bytes[VERDICT_BYTES] = b""
        returned, verdict = raw_call(
            self,
            abi_encode(slice(lines, at + 2, length), method_id=method_id("rehearse(bytes)")),
            max_outsize=VERDICT_BYTES,
            is_delegate_call=True,
            revert_on_failure=False,
        )
        if len(verdict) != VERDICT_BYTES:
            raw_revert(verdict)
        verdicts.append(abi_decode(verdict, Verdict))
        at += 2 + length
    errors.require(at == len(lines), errors.MALFORMED_BATCH)
    return verdicts


@external
def rehearse(line: Bytes[MAX_BYTES]):
    """
    @notice Make one call to the registry and undo it, by reverting with its `Verdict`.
    """
    verdict: Verdict = empty(Verdict)
    owed_before: uint256 = earnings.owed[msg.sender] >> 1
    applied: bool = False
    answer: Bytes[32] = b""
    gas_before: uint256 = msg.gas
    applied, answer = raw_call(
        self, line, max_outsize=32, is_delegate_call=True, revert_on_failure=False
    )
    verdict.gasUsed = gas_before - msg.gas

    if applied:
        verdict.failed = len(answer) == 32 and convert(answer, uint256) == 0
        verdict.earned = (earnings.owed[msg.sender] >> 1) - owed_before
    else:
        verdict.refusal = self.refusal_in(answer)
    raw_revert(abi_encode(verdict))


@internal
@pure
def length_of(head: Bytes[6]) -> uint256:
    length: uint256 = convert(slice(head, 0, 2), uint256)
    errors.require(
        length >= 4 and convert(slice(head, 2, 4), bytes4) in [EXECUTE, STOP, EVICT, SWEEP],
        errors.MALFORMED_BATCH,
    )
    return length


@internal
@pure
def refusal_in(reason: Bytes[32]) -> bytes4:
    """
    @notice Revert if the line lacked gas, or whoever sets the limit would choose what is skipped.
    @dev Every refusal has a selector, so a line that gives none has run dry.
    """
    errors.require(len(reason) >= 4, errors.OUT_OF_GAS)
    refusal: bytes4 = convert(slice(reason, 0, 4), bytes4)
    errors.require(refusal not in [errors.OUT_OF_GAS, errors.TOKEN_OUT_OF_GAS], errors.OUT_OF_GAS)
    return refusal
