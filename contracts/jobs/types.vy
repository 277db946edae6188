# pragma version 0.4.3
"""
@title Job types
@notice The structures and bounds that the job registry's modules share.
"""

from ..shared import ecdsa

# Vyper lays out memory by declared bounds, so every batch pays for these whatever it carries.
MAX_LINES: constant(uint256) = 64
MAX_CID_BYTES: constant(uint256) = 96


struct Order:
    c: bytes32
    modelId: uint32
    slaSecs: uint32
    rateIn: uint128
    rateOut: uint128
    unitsIn: uint32
    unitsOut: uint32
    designated: uint32
    expiresAt: uint64
    taskCid: Bytes[MAX_CID_BYTES]


# A signed claim, fail or cancel. With its signature in three words it has a fixed size, which takes
# half the calldata of a line with `bytes`.
struct Operation:
    jobId: bytes32
    issuedAt: uint64
    sig: ecdsa.Signature


struct Settlement:
    jobId: bytes32
    completionTok: uint32
    resultCid: Bytes[MAX_CID_BYTES]
    issuedAt: uint64
    sig: ecdsa.Signature


# What is fixed when a job is posted. The numbers have the ranges of `Order`'s, and are widened
# once so that the arithmetic needs no conversions.
struct Terms:
    owner: address
    model_id: uint32
    designated: uint32
    sla_secs: uint256
    expires_at: uint256
    rate_in: uint256
    rate_out: uint256
    units_in: uint256
    units_out: uint256
    fee_bps: uint256
    gas_fee: uint256
    prepaid: bool
