# pragma version 0.4.3
"""
@title Rows
@notice The part of a job that never changes, as bytes in a page.
@dev Bytes  Content (widths in bits, high to low)
     32     owner 160, model 32, designated 32, SLA 32
     32     rateIn 40, rateOut 40, gasFee 40, unitsIn 32, unitsOut 32, expiresAt 56,
            feeBps 14, wide 1, prepaid 1
     32     c
     64     only if wide, when one of them outgrows 40 bits: rateIn 128, rateOut 128, gasFee 256
     64     unless prepaid: the payment authorization, r then v and s as EIP-2098 packs them
     1..96  taskCid
"""

from ..shared import ecdsa
from . import pages
from . import types

FIXED_BYTES: constant(uint256) = 96
WIDE_BYTES: constant(uint256) = 64
AUTH_BYTES: constant(uint256) = 64
MAX_BYTES: constant(uint256) = FIXED_BYTES + WIDE_BYTES + AUTH_BYTES + types.MAX_CID_BYTES

PREPAID: constant(uint256) = 1
WIDE: constant(uint256) = 2
BITS_32: constant(uint256) = 2**32 - 1
BITS_40: constant(uint256) = 2**40 - 1
BITS_128: constant(uint256) = 2**128 - 1


@internal
@pure
def encode(
    terms: types.Terms, c: bytes32, auth: ecdsa.Signature, task_cid: Bytes[types.MAX_CID_BYTES]
) -> Bytes[MAX_BYTES]:
    """
    @param auth Already verified, so that `s` is low and `v` is 27 or 28. Ignored if prepaid.
    """
    parties: uint256 = (
        convert(terms.owner, uint256) << 96
        | convert(terms.model_id, uint256) << 64
        | convert(terms.designated, uint256) << 32
        | terms.sla_secs
    )
    numbers: uint256 = (
        terms.units_in << 104
        | terms.units_out << 72
        | terms.expires_at << 16
        | terms.fee_bps << 2
        | convert(terms.prepaid, uint256)
    )

    wide: Bytes[WIDE_BYTES] = b""
    if self.is_wide(terms):
        numbers |= WIDE
        wide = concat(
            convert(terms.rate_in << 128 | terms.rate_out, bytes32),
            convert(terms.gas_fee, bytes32),
        )
    else:
        numbers |= terms.rate_in << 216 | terms.rate_out << 176 | terms.gas_fee << 136

    payment: Bytes[AUTH_BYTES] = b""
    if not terms.prepaid:
        payment = concat(
            auth.r,
            convert(convert(auth.v == 28, uint256) << 255 | convert(auth.s, uint256), bytes32),
        )

    return concat(convert(parties, bytes32), convert(numbers, bytes32), c, wide, payment, task_cid)


@internal
@view
def read_terms(row: uint256) -> types.Terms:
    parties: uint256 = 0
    numbers: uint256 = 0
    parties, numbers = pages.read_words(row, 0)

    terms: types.Terms = types.Terms(
        owner=convert(parties >> 96, address),
        model_id=convert((parties >> 64) & BITS_32, uint32),
        designated=convert((parties >> 32) & BITS_32, uint32),
        sla_secs=parties & BITS_32,
        expires_at=(numbers >> 16) & (2**56 - 1),
        rate_in=numbers >> 216,
        rate_out=(numbers >> 176) & BITS_40,
        units_in=(numbers >> 104) & BITS_32,
        units_out=(numbers >> 72) & BITS_32,
        fee_bps=(numbers >> 2) & (2**14 - 1),
        gas_fee=(numbers >> 136) & BITS_40,
        prepaid=numbers & PREPAID != 0,
    )
    if numbers & WIDE != 0:
        rates: uint256 = 0
        rates, terms.gas_fee = pages.read_words(row, FIXED_BYTES)
        terms.rate_in = rates >> 128
        terms.rate_out = rates & BITS_128
    return terms


@internal
@view
def read_authorization(row: uint256, terms: types.Terms) -> ecdsa.Signature:
    r: uint256 = 0
    v_and_s: uint256 = 0
    r, v_and_s = pages.read_words(row, self.authorization_offset(terms))
    return ecdsa.Signature(
        v=27 if v_and_s >> 255 == 0 else 28,
        r=convert(r, bytes32),
        s=convert(v_and_s & (2**255 - 1), bytes32),
    )


@internal
@view
def read_commitment(row: uint256) -> bytes32:
    return convert(pages.read_words(row, 32)[1], bytes32)


@internal
@view
def read_task_cid(row: uint256, terms: types.Terms) -> Bytes[types.MAX_CID_BYTES]:
    return pages.read_cid(
        row, self.authorization_offset(terms) + (0 if terms.prepaid else AUTH_BYTES)
    )


@internal
@pure
def is_wide(terms: types.Terms) -> bool:
    return (terms.rate_in | terms.rate_out | terms.gas_fee) > BITS_40


@internal
@pure
def authorization_offset(terms: types.Terms) -> uint256:
    return FIXED_BYTES + WIDE_BYTES if self.is_wide(terms) else FIXED_BYTES
