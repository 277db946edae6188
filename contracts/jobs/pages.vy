# pragma version 0.4.3
"""
@title Pages
@notice Write-once bytes, kept as the code of data contracts: 200 gas a byte against 690 in slots.
@dev A page is named by the CREATE nonce that made it, so the contract must create nothing else.
     A pointer has 64 bits: page 40, offset 15, and 9 for the form of the piece's CID.

     To write many pieces to one page, start a draft from `BLANK`, ask `pointer` where each piece
     will land before appending it, and end with `record(raw_create(draft))`. Callers hold the draft
     themselves because passing it here would copy it, and memory is priced quadratically.
"""

from . import cids
from . import types

# Init code that returns all that follows it, padded with zeros to at least 96 bytes:
#   PUSH1 21, CODESIZE, SUB, DUP1, PUSH1 21, PUSH0, CODECOPY       copy the page, keep its size
#   PUSH1 96, DUP2, DUP2, GT, PUSH1 18, JUMPI, POP, JUMPDEST       the larger of that and 96
#   PUSH0, RETURN
# Then the page's first byte, a STOP, so that its data can never be executed.
BLANK: constant(Bytes[BLANK_BYTES]) = x"601538038060155f396060818111601257505b5ff300"
LOADER_BYTES: constant(uint256) = 21
BLANK_BYTES: constant(uint256) = LOADER_BYTES + 1

MAX_PIECE_BYTES: constant(uint256) = 322
OFFSET_MASK: constant(uint256) = 2**15 - 1
FORM_BITS: constant(uint256) = 9
FORM_MASK: constant(uint256) = 2**FORM_BITS - 1

# The contract's own nonce, which the EVM does not expose.
next_page: uint256


@deploy
def __init__():
    self.next_page = 1


@internal
@view
def pointer(draft_size: uint256) -> uint256:
    """
    @return Where a piece will be, if it is appended to a draft of `draft_size` bytes. The caller
            adds the form.
    """
    return self.next_page << 24 | unsafe_sub(draft_size, LOADER_BYTES) << FORM_BITS


@internal
def record(page: address):
    """
    @notice Count a page that was just created.
    """
    number: uint256 = self.next_page
    # This fails only on a chain that derives CREATE addresses in another way.
    assert page == self.address_of(number << 24)
    self.next_page = number + 1


@internal
def write(piece: Bytes[MAX_PIECE_BYTES]):
    """
    @notice Create a page of one piece, at `pointer(BLANK_BYTES)`.
    """
    self.record(raw_create(concat(BLANK, piece)))


@internal
@view
def read_words(page: address, offset: uint256) -> uint256[2]:
    return abi_decode(slice(page.code, offset, 64), uint256[2])


@internal
@view
def read_cid(pointer: uint256, skip: uint256) -> Bytes[types.MAX_CID_BYTES]:
    """
    @return The CID that follows a piece's first `skip` bytes.
    @dev Vyper reads code only in lengths fixed at compile time and never past its end. So this
         takes a window of 96 bytes round the CID, and no page is shorter than that.
    """
    page: address = self.address_of(pointer)
    start: uint256 = unsafe_add((pointer >> FORM_BITS) & OFFSET_MASK, skip)
    window_start: uint256 = min(start, unsafe_sub(page.codesize, types.MAX_CID_BYTES))
    window: Bytes[types.MAX_CID_BYTES] = slice(page.code, window_start, types.MAX_CID_BYTES)
    return cids.restore(pointer & FORM_MASK, window, unsafe_sub(start, window_start))


@internal
@view
def address_of(pointer: uint256) -> address:
    """
    @return Its page's address: the last 20 bytes of keccak256(rlp([self, number])).
    """
    number: uint256 = pointer >> 24
    # RLP writes a number below 128 as one byte, and any other as 0x80 + its width, then its bytes.
    nonce: uint256 = number
    width: uint256 = 0
    if number >= 128:
        for i: uint256 in range(1, 6):
            width = i
            if number >> unsafe_mul(8, i) == 0:
                break
        nonce |= (128 | width) << unsafe_mul(8, width)
    # 0xd6 + width opens the list and 0x94 the address. The encoding is left-aligned in one word.
    encoded: uint256 = unsafe_add(214, width) << 248 | 148 << 240 | convert(self, uint256) << 80
    encoded |= nonce << unsafe_sub(72, unsafe_mul(8, width))
    hashed: bytes32 = keccak256(slice(convert(encoded, bytes32), 0, unsafe_add(23, width)))
    return convert(convert(hashed, uint256) << 96 >> 96, address)
