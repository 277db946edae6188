# pragma version 0.4.3
"""
@title ERC-20 transfers
@notice Payments by the escrow and its collector, in whichever token a channel names.
"""

from . import errors


@internal
def transfer(token: address, payee: address, amount: uint256):
    """
    @notice Pay `payee`, or revert. A token with code may return nothing in place of `true`.
    """
    result: Bytes[32] = raw_call(
        token,
        abi_encode(payee, amount, method_id=method_id("transfer(address,uint256)")),
        max_outsize=32,
    )
    has_paid: bool = token.is_contract
    if len(result) != 0:
        has_paid = len(result) == 32 and extract32(result, 0, output_type=uint256) == 1
    errors.require_with(has_paid, errors.SAFE_ERC20_FAILED_OPERATION, convert(token, bytes32))
