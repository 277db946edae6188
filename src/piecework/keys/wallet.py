"""A wallet key, and the contracts' rule for who signed a digest."""

import re
from functools import lru_cache

import coincurve

from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import keccak, to_hex

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


class Wallet:
    """A secp256k1 key. Its `repr` shows the address alone."""

    def __init__(self, key: str | bytes) -> None:
        if isinstance(key, str):
            digits = re.fullmatch(r"(?:0x)?([0-9a-f]{64})", key.strip().lower())
            key = bytes.fromhex(digits[1]) if digits else b""
        if len(key) != 32 or not 0 < int.from_bytes(key) < CURVE_ORDER:
            raise InvalidInput("That is not a wallet key, which is 64 hex digits after 0x.")
        self._key = coincurve.PrivateKey(key)
        self.address = _address_of(self._key.public_key.format(compressed=False))

    def __repr__(self) -> str:
        return f"Wallet({self.address})"

    @property
    def secret(self) -> bytes:
        return self._key.secret

    def sign(self, digest: bytes) -> bytes:
        """Return the deterministic signature `r ‖ s ‖ v`, with low `s` and `v` 27 or 28."""
        signature = self._key.sign_recoverable(digest, hasher=None)
        return signature[:64] + bytes([signature[64] + 27])

    def sign_text(self, text: str) -> bytes:
        """Return the EIP-191 signature of `text`."""
        message = text.encode()
        return self.sign(keccak(b"\x19Ethereum Signed Message:\n%d%b" % (len(message), message)))


def signer_of(digest: bytes, signature: bytes) -> str | None:
    """Recover the signer of `digest`. Return None for a signature that the contracts reject."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    if int.from_bytes(signature[32:64]) > CURVE_ORDER // 2:
        return None
    recoverable = signature[:64] + bytes([signature[64] - 27])
    try:
        key = coincurve.PublicKey.from_signature_and_message(recoverable, digest, hasher=None)
    except ValueError:
        return None
    return _address_of(key.format(compressed=False))


@lru_cache(1024)
def _address_of(public_key: bytes) -> str:
    return to_hex(keccak(public_key[1:])[12:])
