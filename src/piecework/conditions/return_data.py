"""Taking a value out of what a contract answered, as strictly as the interpreter does."""

from piecework.conditions.definition import MAX_RESOLVER_DATA, MAX_RETURN_DATA, Pick, Shape
from piecework.conditions.errors import Fault
from piecework.conditions.program import MAX_TEXT

_BITS = {Shape.BOOL: 1, Shape.ADDRESS: 160}


def pick_value(answer: bytes, pick: Pick) -> int | bytes | None:
    """A word, a string's bytes, or None if the answer has no such value."""
    answer, base = answer[:MAX_RETURN_DATA], 0
    for hop in pick.hops:
        offset = _word_at(answer, base + 32 * hop)
        if offset is None:
            return None
        base += offset
    word = _word_at(answer, base + 32 * pick.word)
    if word is None:
        return None
    if pick.shape is Shape.STRING:
        return _bytes_at(answer, base + word, MAX_TEXT)
    return None if word >> _BITS.get(pick.shape, 256) else word


def outside_value(value: bytes, shape: Shape) -> int | bytes | None:
    """The same for an outside value, which comes bare."""
    if shape is Shape.STRING:
        return value if len(value) <= MAX_TEXT else None
    return pick_value(value, Pick(shape)) if len(value) == 32 else None


def decode_resolver_result(answer: bytes | None) -> bytes | None:
    """The data in a check's `(bool, bytes)`, or None if it says no."""
    if answer is None or len(answer) < 96:
        raise Fault("CheckFailed", "the resolver's check reverts, or answers too little")
    ready, offset = int.from_bytes(answer[:32]), int.from_bytes(answer[32:64])
    if ready == 0:
        return None
    data = _bytes_at(answer, offset, MAX_RESOLVER_DATA) if ready == 1 else None
    if data is None:
        raise Fault("CheckFailed", "the resolver's check does not answer (bool, bytes) in bounds")
    return data


def _word_at(answer: bytes, offset: int) -> int | None:
    return int.from_bytes(answer[offset : offset + 32]) if offset + 32 <= len(answer) else None


def _bytes_at(answer: bytes, offset: int, most: int) -> bytes | None:
    length = _word_at(answer, offset)
    if length is None or length > min(most, len(answer) - offset - 32):
        return None
    return answer[offset + 32 : offset + 32 + length]
