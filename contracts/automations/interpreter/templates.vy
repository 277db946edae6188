# pragma version 0.4.3
"""
@title Templates
@notice Calldata with holes for computed words. A hole in nested calldata is not aligned.
@dev Reads and calls are filled apart because their bounds differ. Vyper puts a function's memory
     above that of all that it calls, so room for a call's calldata under the machine, which makes
     the reads, would cost every job thousands of gas.
"""

from .. import types
from . import opcodes
from . import request

# A selector and two words. With its length and its count of holes, that is 71 bytes.
PLAIN_BYTES: constant(uint256) = 68

READ_WORDS: constant(uint256) = types.MAX_READ_BYTES // 32

# With the length before them.
CALL_WORDS: constant(uint256) = 1 + types.MAX_CALL_BYTES // 32

# What the last program left for its template.
holes: transient(uint256[opcodes.MAX_STACK])


@internal
@view
def if_plain(template: uint256) -> Bytes[PLAIN_BYTES + 3]:
    """
    @return The calldata if it is short and has no holes, as most is, and else nothing.
    """
    if unsafe_add(template, request.DEFINITION + 71) > len(msg.data):
        return b""
    whole: Bytes[PLAIN_BYTES + 3] = slice(msg.data, unsafe_add(request.DEFINITION, template), 71)
    length: uint256 = extract32(whole, 0, output_type=uint256) >> 240
    if length > PLAIN_BYTES or convert(slice(whole, unsafe_add(length, 2), 1), uint256) != 0:
        return b""
    return slice(whole, 2, length)


@internal
@view
def for_read(template: uint256) -> Bytes[types.MAX_READ_BYTES]:
    length: uint256 = request.fetch(template) >> 240
    at: uint256 = unsafe_add(template, 2)
    words: DynArray[uint256, READ_WORDS] = []
    for i: uint256 in range(unsafe_add(length, 31) >> 5, bound=READ_WORDS):
        words.append(request.fetch(unsafe_add(at, i << 5)))

    at = unsafe_add(at, length)
    for i: uint256 in range(request.fetch(at) >> 248, bound=opcodes.MAX_STACK):
        offset: uint256 = self.offset(at, i)
        word: uint256 = self.holes[i]
        words[offset >> 5] |= word >> ((offset & 31) << 3)
        if offset & 31 != 0:
            words[(offset >> 5) + 1] |= word << (256 - ((offset & 31) << 3))
    return convert(
        slice(abi_encode(words, ensure_tuple=False), 32, length), Bytes[types.MAX_READ_BYTES]
    )


@internal
@view
def for_call(template: uint256) -> DynArray[uint256, CALL_WORDS]:
    """
    @return The calldata as the ABI encodes `bytes`: its length, and then its words.
    """
    length: uint256 = request.fetch(template) >> 240
    words: DynArray[uint256, CALL_WORDS] = [length]
    at: uint256 = unsafe_add(template, 2)
    for i: uint256 in range(unsafe_add(length, 31) >> 5, bound=CALL_WORDS):
        words.append(request.fetch(unsafe_add(at, i << 5)))

    at = unsafe_add(at, length)
    for i: uint256 in range(request.fetch(at) >> 248, bound=opcodes.MAX_STACK):
        offset: uint256 = self.offset(at, i)
        word: uint256 = self.holes[i]
        words[(offset >> 5) + 1] |= word >> ((offset & 31) << 3)
        if offset & 31 != 0:
            words[(offset >> 5) + 2] |= word << (256 - ((offset & 31) << 3))
    return words


@internal
@view
def offset(offsets: uint256, index: uint256) -> uint256:
    return (request.fetch(unsafe_add(offsets, index << 1)) >> 232) & 65535
