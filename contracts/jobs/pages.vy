# pragma version 0.4.3
"""
@title Pages
@notice Write-once bytes, kept as the code of data contracts: 200 gas a byte against 690 in slots.
@dev A page is named by the CREATE nonce that made it, so the contract must create nothing else.
     A pointer has 64 bits: page 40, offset 15, size 9.

     To write many pieces to one page, start a draft from `BLANK`, ask `pointer` where each piece
     will land before appending it, and end with `record(raw_create(draft))`. Callers hold the draft
     themselves because passing it here would copy it, and memory is priced quadratically.
"""

from . import types

# Init code that returns all that follows it:
# PUSH1 11, CODESIZE, SUB, DUP1, PUSH1 11, PUSH0, CODECOPY, PUSH0, RETURN.
# Then the page's first byte, a STOP, so that its data can never be executed.
BLANK: constant(Bytes[BLANK_BYTES]) = x"600b380380600b5f395ff300"
LOADER_BYTES: constant(uint256) = 11
BLANK_BYTES: constant(uint256) = LOADER_BYTES + 1

MAX_PIECE_BYTES: constant(uint256) = 320
OFFSET_MASK: constant(uint256) = 2**15 - 1
SIZE_MASK: constant(uint256) = 2**9 - 1

# The contract's own nonce, which the EVM does not expose.
next_page: uint256


@deploy
def __init__():
    self.next_page = 1


@internal
@view
def pointer(draft_size: uint256, size: uint256) -> uint256:
    """
    @return Where `size` bytes will be, if they are appended to a draft of `draft_size` bytes.
    """
    return self.next_page << 24 | (draft_size - LOADER_BYTES) << 9 | size


@internal
def record(page: address):
    """
    @notice Count a page that was just created.
    """
    number: uint256 = self.next_page
    assert page == self.address_of(number), "page is not at its CREATE address"
    self.next_page = number + 1


@internal
def write(piece: Bytes[MAX_PIECE_BYTES]):
    """
    @notice Create a page of one piece, at `pointer(BLANK_BYTES, len(piece))`.
    """
    self.record(raw_create(concat(BLANK, piece)))


@internal
@view
def read_words(pointer: uint256, skip: uint256) -> (uint256, uint256):
    """
    @return The 64 bytes of a piece that follow its first `skip`.
    """
    page: address = self.address_of(pointer >> 24)
    data: Bytes[64] = slice(page.code, ((pointer >> 9) & OFFSET_MASK) + skip, 64)
    return extract32(data, 0, output_type=uint256), extract32(data, 32, output_type=uint256)


@internal
@view
def read_cid(pointer: uint256, skip: uint256) -> Bytes[types.MAX_CID_BYTES]:
    """
    @return A piece without its first `skip` bytes.
    @dev Vyper reads code only in lengths fixed at compile time and never past its end, hence
         the steps of 8 and 1. Only views come here.
    """
    page: address = self.address_of(pointer >> 24)
    start: uint256 = ((pointer >> 9) & OFFSET_MASK) + skip
    size: uint256 = (pointer & SIZE_MASK) - skip

    cid: Bytes[types.MAX_CID_BYTES] = b""
    for _: uint256 in range(size // 8 + size % 8, bound=types.MAX_CID_BYTES):
        at: uint256 = start + len(cid)
        step: Bytes[8] = slice(page.code, at, 1)
        if size - len(cid) >= 8:
            step = slice(page.code, at, 8)
        cid = convert(concat(cid, step), Bytes[types.MAX_CID_BYTES])
    return cid


@internal
@view
def address_of(number: uint256) -> address:
    """
    @return The last 20 bytes of keccak256(rlp([self, number])).
    """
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
    return convert(convert(hashed, uint256) & (2**160 - 1), address)
