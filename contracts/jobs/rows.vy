# pragma version 0.4.3
"""
@title Rows
@notice The part of a job that never changes, as bytes in a page. What an owner's jobs tend to
        have in common is a heading, which a page holds once for all the rows that share it.
@dev Bytes  A heading (widths in bits, high to low)
     32     owner 160, model 32, designated 32, SLA 32
     17     rateIn 40, rateOut 40, gasFee 40, feeBps 14, wide 1, prepaid 1
     64     only if wide, when one of them outgrows 40 bits: rateIn 128, rateOut 128, gasFee 256

     Bytes  A row
     17     its heading's offset in the page 16, unitsIn 32, unitsOut 32, expiresAt 56
     32     c
     64     unless prepaid: the payment authorization, r then v and s as EIP-2098 packs them
     1..96  taskCid, shortened
"""

from ..shared import ecdsa
from . import cids
from . import pages
from . import types

uses: pages


struct Row:
    pointer: uint256
    data: Bytes[MAX_BYTES]  # its heading, unless the draft has it already, and then the row


NUMBERS_BYTES: constant(uint256) = 17
HEADING_BYTES: constant(uint256) = 32 + NUMBERS_BYTES
MAX_HEADING_BYTES: constant(uint256) = HEADING_BYTES + 64
FIXED_BYTES: constant(uint256) = NUMBERS_BYTES + 32
AUTH_BYTES: constant(uint256) = 64
MAX_BYTES: constant(uint256) = MAX_HEADING_BYTES + FIXED_BYTES + AUTH_BYTES + types.MAX_CID_BYTES

PREPAID: constant(uint256) = 1
WIDE: constant(uint256) = 2
BITS_32: constant(uint256) = 2**32 - 1
BITS_40: constant(uint256) = 2**40 - 1
BITS_128: constant(uint256) = 2**128 - 1

# Where the draft has a heading. A key mixes in the page's number, so none ever needs clearing.
heading_offsets: transient(HashMap[uint256, uint256])


@internal
def encode(
    terms: types.Terms, order: types.Order, auth: ecdsa.Signature, draft_size: uint256
) -> Row:
    """
    @param auth Already verified, so that `s` is low and `v` is 27 or 28. Ignored if prepaid.
    @return A row that the caller must append to its draft of the next page.
    """
    place: uint256 = pages.pointer(draft_size)
    heading: Bytes[MAX_HEADING_BYTES] = self.heading_of(terms)
    key: uint256 = convert(keccak256(heading), uint256) ^ pages.next_page
    heading_offset: uint256 = self.heading_offsets[key]
    if heading_offset == 0:
        heading_offset = (place >> pages.FORM_BITS) & pages.OFFSET_MASK
        self.heading_offsets[key] = heading_offset
        place = unsafe_add(place, len(heading) << pages.FORM_BITS)
    else:
        heading = b""

    numbers: uint256 = (
        heading_offset << 120 | terms.units_in << 88 | terms.units_out << 56 | terms.expires_at
    )
    payment: Bytes[AUTH_BYTES] = b""
    if not terms.prepaid:
        payment = abi_encode(
            auth.r, convert(auth.v == 28, uint256) << 255 | convert(auth.s, uint256)
        )
    cid: cids.Kept = cids.shorten(order.taskCid)
    return Row(
        pointer=place | cid.form,
        data=concat(heading, self.as_17_bytes(numbers), order.c, payment, cid.data),
    )


@internal
@view
def read_terms(row: uint256) -> types.Terms:
    page: address = pages.address_of(row)
    numbers: uint256 = pages.read_words(page, unsafe_sub(self.end_of_fixed(row), 64))[0]
    heading_offset: uint256 = (numbers >> 120) & pages.OFFSET_MASK
    heading: uint256[2] = pages.read_words(page, heading_offset)
    parties: uint256 = heading[0]
    prices: uint256 = heading[1] >> (256 - 8 * NUMBERS_BYTES)

    terms: types.Terms = types.Terms(
        owner=convert(parties >> 96, address),
        model_id=convert((parties >> 64) & BITS_32, uint32),
        designated=convert((parties >> 32) & BITS_32, uint32),
        sla_secs=parties & BITS_32,
        expires_at=numbers & (2**56 - 1),
        rate_in=prices >> 96,
        rate_out=(prices >> 56) & BITS_40,
        units_in=(numbers >> 88) & BITS_32,
        units_out=(numbers >> 56) & BITS_32,
        fee_bps=(prices >> 2) & (2**14 - 1),
        gas_fee=(prices >> 16) & BITS_40,
        prepaid=prices & PREPAID != 0,
    )
    if prices & WIDE != 0:
        wide: uint256[2] = pages.read_words(page, unsafe_add(heading_offset, HEADING_BYTES))
        terms.rate_in = wide[0] >> 128
        terms.rate_out = wide[0] & BITS_128
        terms.gas_fee = wide[1]
    return terms


@internal
@view
def read_authorization(row: uint256) -> ecdsa.Signature:
    packed: uint256[2] = pages.read_words(pages.address_of(row), self.end_of_fixed(row))
    return ecdsa.Signature(
        v=27 if packed[1] >> 255 == 0 else 28,
        r=convert(packed[0], bytes32),
        s=convert(packed[1] << 1 >> 1, bytes32),
    )


@internal
@view
def read_commitment(row: uint256) -> bytes32:
    start: uint256 = unsafe_sub(self.end_of_fixed(row), 64)
    return convert(pages.read_words(pages.address_of(row), start)[1], bytes32)


@internal
@view
def read_task_cid(row: uint256, prepaid: bool) -> Bytes[types.MAX_CID_BYTES]:
    return pages.read_cid(row, FIXED_BYTES if prepaid else FIXED_BYTES + AUTH_BYTES)


@internal
@pure
def heading_of(terms: types.Terms) -> Bytes[MAX_HEADING_BYTES]:
    parties: uint256 = (
        convert(terms.owner, uint256) << 96
        | convert(terms.model_id, uint256) << 64
        | convert(terms.designated, uint256) << 32
        | terms.sla_secs
    )
    prices: uint256 = terms.fee_bps << 2 | convert(terms.prepaid, uint256)
    wide: Bytes[64] = b""
    if (terms.rate_in | terms.rate_out | terms.gas_fee) > BITS_40:
        prices |= WIDE
        wide = abi_encode(terms.rate_in << 128 | terms.rate_out, terms.gas_fee)
    else:
        prices |= terms.rate_in << 96 | terms.rate_out << 56 | terms.gas_fee << 16
    return concat(convert(parties, bytes32), self.as_17_bytes(prices), wide)


@internal
@pure
def end_of_fixed(row: uint256) -> uint256:
    """
    @return The offset that follows `c`. The 64 bytes before it end in the row's numbers and `c`,
            and are always there to be read, since a heading comes first.
    """
    return unsafe_add((row >> pages.FORM_BITS) & pages.OFFSET_MASK, FIXED_BYTES)


@internal
@pure
def as_17_bytes(word: uint256) -> bytes17:
    return convert(convert(word, uint136), bytes17)
