# pragma version 0.4.3
"""
@title Channel signatures
@notice The escrow's two ways to check a signature. Each reverts with x402's error.
"""

from ..shared import ecdsa
from . import errors
from . import types

ERC1271_MAGIC_VALUE: constant(bytes4) = 0x1626ba7e


@internal
@pure
def require_key(signer: address, digest: bytes32, raw: Bytes[types.MAX_VOUCHER_SIGNATURE_BYTES]):
    """
    @notice Revert unless the key of `signer` signed `digest`. Its code, if any, is not asked.
    """
    errors.require_with(
        len(raw) == 65, errors.ECDSA_INVALID_SIGNATURE_LENGTH, convert(len(raw), bytes32)
    )
    sig: ecdsa.Signature = ecdsa.parse(raw)
    is_low: bool = convert(sig.s, uint256) <= convert(ecdsa.HALF_CURVE_ORDER, uint256)
    errors.require_with(is_low, errors.ECDSA_INVALID_SIGNATURE_S, sig.s)
    recovered: address = ecrecover(digest, sig.v, sig.r, sig.s)
    errors.require(recovered != empty(address), errors.ECDSA_INVALID_SIGNATURE)
    errors.require(recovered == signer, errors.INVALID_SIGNATURE)


@internal
@view
def require_account(signer: address, digest: bytes32, raw: Bytes[types.MAX_SIGNATURE_BYTES]):
    """
    @notice Revert unless `signer` signed `digest`: by ERC-1271 if it has code, and else by key.
    """
    if not signer.is_contract:
        errors.require(len(raw) == 65, errors.INVALID_SIGNATURE)
        sig: ecdsa.Signature = ecdsa.parse(slice(raw, 0, 65))
        errors.require(ecdsa.signed_by(signer, digest, sig), errors.INVALID_SIGNATURE)
        return

    returned: bool = False
    result: Bytes[32] = b""
    returned, result = raw_call(
        signer,
        abi_encode(digest, raw, method_id=ERC1271_MAGIC_VALUE),
        max_outsize=32,
        is_static_call=True,
        revert_on_failure=False,
    )
    is_valid: bool = (
        returned
        and len(result) == 32
        and extract32(result, 0) == convert(ERC1271_MAGIC_VALUE, bytes32)
    )
    errors.require(is_valid, errors.INVALID_SIGNATURE)
