# pragma version 0.4.3
"""
@title Texts
@notice Strings as single words, so that equal strings are equal words. A short one is packed into
        its word. A long one is its hash, and its bytes are kept for the length of the transaction.
"""

from ...shared import errors
from . import opcodes
from . import request

MAX_BYTES: constant(uint256) = 512
MAX_WORDS: constant(uint256) = 16
LONG: constant(uint256) = 255

# By caller and job as well as by word, so that what a job knows never depends on the rest of its
# batch, or on what its keeper has passed to `evaluate`.
long_texts: transient(HashMap[address, HashMap[uint256, HashMap[uint256, Bytes[MAX_BYTES]]]])


@internal
def to_word(text: Bytes[MAX_BYTES]) -> uint256:
    length: uint256 = len(text)
    if length < 32:
        return convert(convert(text, Bytes[32]), uint256) << (256 - 8 * length) | length
    word: uint256 = convert(keccak256(text), uint256) | LONG
    self.long_texts[msg.sender][request.word(request.ID)][word] = text
    return word


@internal
def literal(at: uint256, length: uint256) -> uint256:
    return self.to_word(self.from_calldata(at, length))


@internal
@view
def from_calldata(at: uint256, length: uint256) -> Bytes[MAX_BYTES]:
    words: DynArray[uint256, MAX_WORDS] = []
    for i: uint256 in range((length + 31) // 32, bound=MAX_WORDS):
        words.append(request.word(at + 32 * i))
    return convert(slice(abi_encode(words), 64, length), Bytes[MAX_BYTES])


@internal
@view
def search(op: uint256, a: uint256, b: uint256) -> (bytes4, uint256):
    assert op <= opcodes.ENDS
    whole_word: uint256 = b if op == opcodes.CONTAINS else a
    part_word: uint256 = a if op == opcodes.CONTAINS else b
    whole: Bytes[MAX_BYTES] = self.bytes_of(whole_word)
    part: Bytes[MAX_BYTES] = self.bytes_of(part_word)
    if (len(whole) == 0 and whole_word != 0) or (len(part) == 0 and part_word != 0):
        return errors.TEXT_UNKNOWN, 0
    if len(part) > len(whole):
        return errors.OK, 0

    slack: uint256 = len(whole) - len(part)
    first: uint256 = slack if op == opcodes.ENDS else 0
    last: uint256 = 0 if op == opcodes.STARTS else slack
    wanted: bytes32 = keccak256(part)
    for at: uint256 in range(first, last + 1, bound=MAX_BYTES + 1):
        if keccak256(slice(whole, at, len(part))) == wanted:
            return errors.OK, 1
    return errors.OK, 0


@internal
@view
def bytes_of(word: uint256) -> Bytes[MAX_BYTES]:
    """
    @return Nothing for a long text that has not come up.
    """
    if word & LONG == LONG:
        return self.long_texts[msg.sender][request.word(request.ID)][word]
    return slice(convert(word, bytes32), 0, word & LONG)
