# pragma version 0.4.3
"""
@title Batches
@notice How a batch reports a line that it skipped.
"""

from ..shared import errors
from . import token


event LineSkipped:
    index: indexed(uint256)
    reason: Bytes[token.MAX_REASON_BYTES]


@internal
def report(index: uint256, refusal: bytes4) -> bytes4:
    """
    @return The line's entry in the batch's answer.
    """
    if refusal != errors.OK:
        self.report_reason(index, errors.as_bytes(refusal))
    return refusal


@internal
def report_reason(index: uint256, reason: Bytes[token.MAX_REASON_BYTES]) -> bytes4:
    """
    @notice Like `report`, for a refusal that may be the token's own.
    """
    if len(reason) == 0:
        return errors.OK
    log LineSkipped(index=index, reason=reason)
    return convert(slice(reason, 0, 4), bytes4)
