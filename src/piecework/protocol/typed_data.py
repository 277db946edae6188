"""EIP-712 hashing for types that are flat lists of words."""

from functools import cache

from piecework.protocol.ids import from_hex, keccak

_CONTRACT_DOMAIN = (
    "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)


def contract_separator(name: str, version: str, chain_id: int, contract: str) -> bytes:
    return hash_struct(_CONTRACT_DOMAIN, hash_text(name), hash_text(version), chain_id, contract)


def digest(separator: bytes, signed_type: str, *members: int | str | bytes) -> bytes:
    return keccak(b"\x19\x01" + separator + hash_struct(signed_type, *members))


def hash_struct(signed_type: str, *members: int | str | bytes) -> bytes:
    """Return EIP-712's `hashStruct`. A member is an integer, a hex address or id, or 32 bytes."""
    return keccak(_type_hash(signed_type) + b"".join(map(_word, members)))


def hash_text(text: str) -> bytes:
    return keccak(text.encode())


def _word(member: int | str | bytes) -> bytes:
    if isinstance(member, int):
        return member.to_bytes(32)
    return (from_hex(member) if isinstance(member, str) else member).rjust(32, b"\0")


_type_hash = cache(hash_text)
