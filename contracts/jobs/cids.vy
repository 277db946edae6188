# pragma version 0.4.3
"""
@title CIDs
@notice A CID of our form is kept as its 32-byte digest, and any other as it came. Either way it
        reads back exactly.
@dev Our form is 59 characters of base 32, and so 295 bits: "b", the bytes 0x01551220, the digest
     and two zero bits. They are handled as two words of text, the first 32 characters and the
     last 32, which overlap. Each step works on all the bytes of a word at once.
"""

from . import types


struct Kept:
    form: uint256  # `DIGEST`, or else the size of `data`
    data: Bytes[types.MAX_CID_BYTES]


DIGEST: constant(uint256) = 256  # above every size

TEXT_BYTES: constant(uint256) = 59
# 0x01_01551220, the 37 bits before the digest. The first word holds 123 more, and leaves 133.
PREFIX: constant(uint256) = 4_317_319_712

NOT_BASE32: constant(uint256) = 1  # neither word of our form decodes to this
EACH_BYTE: constant(uint256) = max_value(uint256) // 255
# The high half of each lane of so many bits.
HIGH_OF_16: constant(uint256) = max_value(uint256) // (2**8 + 1) << 8
HIGH_OF_32: constant(uint256) = max_value(uint256) // (2**16 + 1) << 16
HIGH_OF_64: constant(uint256) = max_value(uint256) // (2**32 + 1) << 32
HIGH_OF_128: constant(uint256) = max_value(uint256) // (2**64 + 1) << 64

# The digits 0 to 25 are "a" to "z", and 26 to 31 are "2" to "7".
LETTER_OFFSET: constant(uint256) = 97
NUMERAL_GAP: constant(uint256) = 73  # from where 26 would be as a letter, down to "2"


@internal
@pure
def shorten(cid: Bytes[types.MAX_CID_BYTES]) -> Kept:
    if len(cid) == TEXT_BYTES:
        first: uint256 = self.decode(convert(slice(cid, 0, 32), uint256))
        if first >> 123 == PREFIX:
            last: uint256 = self.decode(extract32(cid, TEXT_BYTES - 32, output_type=uint256))
            if last & 3 == 0:
                return Kept(form=DIGEST, data=abi_encode((first << 133) | (last >> 2)))
    return Kept(form=len(cid), data=cid)


@internal
@pure
def restore(
    form: uint256, kept: Bytes[types.MAX_CID_BYTES], start: uint256
) -> Bytes[types.MAX_CID_BYTES]:
    """
    @param kept Holds, from `start` on, what `shorten` gave.
    """
    if form != DIGEST:
        return slice(kept, start, form)
    digest: uint256 = extract32(kept, start, output_type=uint256)
    first: bytes32 = self.encode((PREFIX << 123) | (digest >> 133))
    return concat(slice(first, 0, TEXT_BYTES - 32), self.encode(digest << 2))


@internal
@pure
def decode(text: uint256) -> uint256:
    """
    @return The 160 bits that 32 characters stand for, or `NOT_BASE32`.
    """
    # Of valid characters, only the numerals have bit 6 clear. Spelling the digits finds the rest.
    ones: uint256 = EACH_BYTE
    letters: uint256 = unsafe_add(text, unsafe_mul((~text >> 6) & ones, NUMERAL_GAP))
    bits: uint256 = unsafe_sub(letters, unsafe_mul(ones, LETTER_OFFSET)) & unsafe_mul(ones, 31)
    if self.spell(bits) != text:
        return NOT_BASE32
    # Close the gaps: between pairs of digits, then between pairs of pairs, and so on.
    high: uint256 = bits & HIGH_OF_16
    bits = (bits ^ high) | (high >> 3)
    high = bits & HIGH_OF_32
    bits = (bits ^ high) | (high >> 6)
    high = bits & HIGH_OF_64
    bits = (bits ^ high) | (high >> 12)
    high = bits & HIGH_OF_128
    bits = (bits ^ high) | (high >> 24)
    return (bits & (2**80 - 1)) | (bits >> 128 << 80)


@internal
@pure
def encode(bits: uint256) -> bytes32:
    """
    @return The 32 characters for the low 160 bits. Only views come here.
    """
    digits: uint256 = 0
    for i: uint256 in range(32):
        digits |= ((bits >> unsafe_mul(5, i)) & 31) << unsafe_mul(8, i)
    return convert(self.spell(digits), bytes32)


@internal
@pure
def spell(digits: uint256) -> uint256:
    """
    @param digits One in each byte, below 32, so that nothing here carries into the next byte.
    """
    ones: uint256 = EACH_BYTE
    numerals: uint256 = (unsafe_add(digits, unsafe_mul(ones, 32 - 26)) >> 5) & ones
    letters: uint256 = unsafe_add(digits, unsafe_mul(ones, LETTER_OFFSET))
    return unsafe_sub(letters, unsafe_mul(numerals, NUMERAL_GAP))
