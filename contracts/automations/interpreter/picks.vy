# pragma version 0.4.3
"""
@title Picks
@notice One value out of an ABI-encoded answer. The answer is a stranger's, so no bytes in it can
        make this revert.
"""

from .. import types
from . import texts

uses: texts

UNUSED: constant(uint256) = 0
WORD: constant(uint256) = 1
BOOLEAN: constant(uint256) = 2
ADDRESS: constant(uint256) = 3
STRING: constant(uint256) = 4

NO_HOP: constant(uint256) = 255
NO_HOPS: constant(uint256) = 65535 << 8


@internal
def pick(how: uint256, answer: Bytes[types.MAX_REPORT_BYTES], base: uint256) -> (bool, uint256):
    """
    @param how Four bytes: the type, two hops and the word.
    @param base Where the answer proper starts, after what an account has put before it.
    """
    size: uint256 = len(answer)
    if how & NO_HOPS != NO_HOPS:
        for hop: uint256 in [(how >> 16) & 255, (how >> 8) & 255]:
            if hop != NO_HOP:
                if base + 32 * hop + 32 > size:
                    return False, 0
                base += min(extract32(answer, base + 32 * hop, output_type=uint256), size)
    at: uint256 = unsafe_add(base, (how & 255) << 5)
    if unsafe_add(at, 32) > size:
        return False, 0
    word: uint256 = extract32(answer, at, output_type=uint256)
    if how >> 24 == WORD:
        return True, word
    if how >> 24 != STRING:
        return self.is_a(how >> 24, word), word

    at = base + min(word, size) + 32
    if at > size:
        return False, 0
    length: uint256 = extract32(answer, at - 32, output_type=uint256)
    if length > min(size - at, texts.MAX_BYTES):
        return False, 0
    return True, texts.to_word(convert(slice(answer, at, length), Bytes[texts.MAX_BYTES]))


@internal
@pure
def is_a(kind: uint256, word: uint256) -> bool:
    return kind == WORD or word >> (1 if kind == BOOLEAN else 160) == 0
