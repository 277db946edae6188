# pragma version 0.4.3
"""
@title Templates
@notice Calldata with holes for computed words. A hole in nested calldata is not aligned.
"""

from .. import types
from . import opcodes
from . import request

MAX_WORDS: constant(uint256) = types.MAX_CALL_BYTES // 32


@internal
@view
def hole_count(template: uint256) -> uint256:
    length: uint256 = request.fetch(template) >> 240
    return request.fetch(unsafe_add(template, unsafe_add(length, 2))) >> 248


@internal
@view
def fill(
    template: uint256, stack: DynArray[uint256, opcodes.MAX_STACK]
) -> Bytes[types.MAX_CALL_BYTES]:
    """
    @notice The template's calldata, with the top of `stack` in its holes.
    """
    length: uint256 = request.fetch(template) >> 240
    at: uint256 = unsafe_add(template, 2)
    words: DynArray[uint256, MAX_WORDS] = []
    for i: uint256 in range(unsafe_add(length, 31) >> 5, bound=MAX_WORDS):
        words.append(request.fetch(unsafe_add(at, i << 5)))

    at = unsafe_add(at, length)
    count: uint256 = request.fetch(at) >> 248
    for i: uint256 in range(count, bound=opcodes.MAX_STACK):
        hole: uint256 = (request.fetch(at + 2 * i) >> 232) & 65535
        word: uint256 = stack[len(stack) - count + i]
        skew: uint256 = (hole & 31) << 3
        words[hole >> 5] |= word >> skew
        if skew != 0:
            words[(hole >> 5) + 1] |= word << (256 - skew)
    return convert(
        slice(abi_encode(words, ensure_tuple=False), 32, length), Bytes[types.MAX_CALL_BYTES]
    )
