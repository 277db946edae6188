"""Hashes and the ids that are made from them.

Addresses, job ids and transaction hashes are lower-case `0x` strings everywhere in the package.
"""

import base64
import hashlib
import re

from Crypto.Hash import keccak as _keccak

from piecework.protocol.errors import InvalidInput

ZERO_ADDRESS = "0x" + "00" * 20
CID_PATTERN = r"^bafkrei[a-z2-7]{52}$"

# CIDv1, the raw codec, SHA-256, 32 bytes.
_CID_PREFIX = bytes([0x01, 0x55, 0x12, 0x20])


def keccak(data: bytes) -> bytes:
    return _keccak.new(data=data, digest_bits=256).digest()


def to_hex(data: bytes) -> str:
    return "0x" + data.hex()


def from_hex(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("0x"))


def job_id_of(owner: str, c: bytes) -> str:
    return to_hex(keccak(from_hex(owner) + c))


def cid_of(data: bytes) -> str:
    return cid_from_digest(hashlib.sha256(data).digest())


def cid_from_digest(sha256: bytes) -> str:
    return "b" + base64.b32encode(_CID_PREFIX + sha256).decode().rstrip("=").lower()


def is_cid(text: str) -> bool:
    """Return whether `text` is a CID as we make them. The chain accepts any bytes as a location."""
    return re.fullmatch(CID_PATTERN, text) is not None


def parse_job_id(text: str) -> str:
    """Validate a typed job id, and return it in lower case."""
    return _parse_hex(text, 32, "a job id")


def parse_address(text: str) -> str:
    """Validate a typed address, and return it in lower case. Mixed case must pass EIP-55."""
    address = _parse_hex(text, 20, "an address")
    digits = text.strip()[2:]
    if digits not in (digits.lower(), digits.upper(), checksummed(address)[2:]):
        raise InvalidInput(f"{text.strip()} has a wrong checksum: check it for a typing mistake.")
    return address


def checksummed(address: str) -> str:
    digits = address[2:].lower()
    mask = keccak(digits.encode()).hex()
    return "0x" + "".join(d.upper() if m >= "8" else d for d, m in zip(digits, mask, strict=False))


def _parse_hex(text: str, size: int, what: str) -> str:
    value = text.strip().lower()
    if not re.fullmatch(f"0x[0-9a-f]{{{2 * size}}}", value):
        # The text is not repeated: it may be a key pasted into the wrong place.
        raise InvalidInput(f"That is not {what}, which is 0x and {2 * size} hex digits.")
    return value
