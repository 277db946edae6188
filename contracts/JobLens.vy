# pragma version 0.4.3
# pragma evm-version cancun
"""
@title JobLens
@license MIT
@notice Reads many compute jobs in one `eth_call`.
@dev It is never deployed. The call carries this creation code, and the constructor reverts with
     its answers, so it needs nothing of the endpoint that a plain call does not.
"""

from jobs import types

MAX_JOBS: constant(uint256) = 64
# An offset, twenty fields, and two locations with their lengths.
MAX_ROW_BYTES: constant(uint256) = 21 * 32 + 2 * (32 + types.MAX_CID_BYTES)


@deploy
def __init__(registry: address, jobIds: DynArray[bytes32, MAX_JOBS]):
    """
    @notice Reverts with `bytes[]`: what `getJob` returns for each id.
    """
    rows: DynArray[Bytes[MAX_ROW_BYTES], MAX_JOBS] = []
    for job_id: bytes32 in jobIds:
        rows.append(
            raw_call(
                registry,
                abi_encode(job_id, method_id=method_id("getJob(bytes32)")),
                max_outsize=MAX_ROW_BYTES,
                is_static_call=True,
            )
        )
    raw_revert(abi_encode(rows))
