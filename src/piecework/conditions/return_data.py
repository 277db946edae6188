"""Decoding of a contract's return data, exactly as strict as the interpreter's."""

from piecework.conditions.definition import MAX_RESOLVER_DATA, MAX_RETURN_DATA, Pick, Shape
from piecework.conditions.errors import Fault
from piecework.conditions.program import MAX_TEXT

_BITS = {Shape.BOOL: 1, Shape.ADDRESS: 160}


def pick_value(data: bytes, pick: Pick) -> int | bytes | None:
    """Return the word or the string's bytes at `pick`, or None if there is no such value."""
    data, base = data[:MAX_RETURN_DATA], 0
    for hop in pick.hops:
        offset = _word_at(data, base + 32 * hop)
        if offset is None:
            return None
        base += offset
    word = _word_at(data, base + 32 * pick.word)
    if word is None:
        return None
    if pick.shape is Shape.STRING:
        return _bytes_at(data, base + word, MAX_TEXT)
    return None if word >> _BITS.get(pick.shape, 256) else word


def outside_value(value: bytes, shape: Shape) -> int | bytes | None:
    """Return an outside value as a word or a string's bytes, or None if it is malformed."""
    if shape is Shape.STRING:
        return value if len(value) <= MAX_TEXT else None
    return pick_value(value, Pick(shape)) if len(value) == 32 else None


def decode_resolver_result(data: bytes | None) -> bytes | None:
    """Return the bytes of a resolver's `(bool, bytes)`, or None if the bool is false."""
    if data is None or len(data) < 96:
        raise Fault("CheckFailed", "the resolver's check reverts, or returns too little")
    ready, offset = int.from_bytes(data[:32]), int.from_bytes(data[32:64])
    if ready == 0:
        return None
    payload = _bytes_at(data, offset, MAX_RESOLVER_DATA) if ready == 1 else None
    if payload is None:
        raise Fault("CheckFailed", "the resolver's check does not return (bool, bytes) in bounds")
    return payload


def _word_at(data: bytes, offset: int) -> int | None:
    return int.from_bytes(data[offset : offset + 32]) if offset + 32 <= len(data) else None


def _bytes_at(data: bytes, offset: int, most: int) -> bytes | None:
    length = _word_at(data, offset)
    if length is None or length > min(most, len(data) - offset - 32):
        return None
    return data[offset + 32 : offset + 32 + length]
