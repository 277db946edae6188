# pragma version 0.4.3
"""
@title Outside values
@notice A value that a keeper brings, signed for one job, revision, read and run.
"""

from ...shared import ecdsa
from ...shared import eip712
from ...shared import errors
from . import picks
from . import request
from . import texts

uses: eip712
uses: texts

OUTSIDE_VALUE_TYPEHASH: public(constant(bytes32)) = keccak256(
    "OutsideValue(uint256 id,uint256 revision,uint256 read,uint256 run,uint256 signedAt,bytes value)"
)

# A signer cannot know the time of the block that its value lands in.
CLOCK_SKEW: constant(uint256) = 60

# signedAt, r, s and v
PREFIX_BYTES: constant(uint256) = 8 + 65


@internal
def take(read: uint256, source: uint256, kind: uint256) -> uint256:
    """
    @param source Points to the signer and the greatest age.
    @param kind The type, as in a pick.
    """
    at: uint256 = 0
    length: uint256 = 0
    at, length = request.input(read)
    errors.require(
        length >= PREFIX_BYTES and length <= PREFIX_BYTES + texts.MAX_BYTES, errors.INPUT_REFUSED
    )

    signed_at: uint256 = request.word(at) >> 192
    sig: ecdsa.Signature = ecdsa.Signature(
        v=convert(request.word(at + 72) >> 248, uint8),
        r=convert(request.word(at + 8), bytes32),
        s=convert(request.word(at + 40), bytes32),
    )
    content: Bytes[texts.MAX_BYTES] = texts.from_calldata(at + PREFIX_BYTES, length - PREFIX_BYTES)
    struct_hash: bytes32 = keccak256(
        abi_encode(
            OUTSIDE_VALUE_TYPEHASH,
            request.word(request.ID),
            request.word(request.REVISION),
            read,
            request.word(request.RUNS),
            signed_at,
            keccak256(content),
        )
    )
    terms: uint256 = request.fetch(source)
    max_age: uint256 = (terms >> 64) & (2**32 - 1)
    errors.require(
        signed_at <= block.timestamp + CLOCK_SKEW
        and block.timestamp <= signed_at + max_age
        and ecdsa.signed_by(convert(terms >> 96, address), eip712.digest(struct_hash), sig),
        errors.INPUT_REFUSED,
    )

    if kind == picks.STRING:
        return texts.to_word(content)
    word: uint256 = request.word(at + PREFIX_BYTES)
    errors.require(len(content) == 32 and picks.is_a(kind, word), errors.INPUT_REFUSED)
    return word
