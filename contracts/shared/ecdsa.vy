# pragma version 0.4.3
"""
@title ECDSA
@notice Signatures of 65 bytes, `r ‖ s ‖ v`, with a low `s`. Anything else has no signer.
"""


struct Signature:
    v: uint8
    r: bytes32
    s: bytes32


# Well above 65, so that a signature of the wrong length is a wrong signer and no decoding failure.
MAX_BYTES: constant(uint256) = 160

HALF_CURVE_ORDER: constant(
    bytes32
) = 0x7fffffffffffffffffffffffffffffff5d576e7357a4501ddfe92f46681b20a0


@internal
@pure
def parse(raw: Bytes[MAX_BYTES]) -> Signature:
    """
    @return All zero if the length is wrong.
    """
    if len(raw) != 65:
        return empty(Signature)
    v: uint8 = convert(extract32(raw, 33, output_type=uint256) & 255, uint8)
    return Signature(v=v, r=extract32(raw, 0), s=extract32(raw, 32))


@internal
@pure
def recover(digest: bytes32, sig: Signature) -> address:
    """
    @return The signer, or the zero address. The precompile refuses a `v` other than 27 or 28.
    """
    if convert(sig.s, uint256) > convert(HALF_CURVE_ORDER, uint256):
        return empty(address)
    return ecrecover(digest, sig.v, sig.r, sig.s)


@internal
@pure
def signed_by(account: address, digest: bytes32, sig: Signature) -> bool:
    return account != empty(address) and self.recover(digest, sig) == account
