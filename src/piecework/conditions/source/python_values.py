"""The loader of Python values, which then go through the same checks as a file."""

from collections.abc import Mapping
from datetime import date, timedelta
from decimal import Decimal

from piecework.conditions.source.document import DocNode, Place, SizeLimit
from piecework.protocol.ids import to_hex

# Under these keys, None and floats are a user's own data.
_FREE_FORM = ("input", "params")


def read_python(value: object, path: str = "") -> DocNode:
    return _node(value, Place(path=path), 0, SizeLimit(), free=False)


def _node(value: object, place: Place, depth: int, limit: SizeLimit, *, free: bool) -> DocNode:
    limit.count(place, depth)

    def child(step: str | int, item: object) -> DocNode:
        here = Place(path=place.path_to(step))
        is_free = free or (step in _FREE_FORM and not place.path.startswith("vars"))
        return _node(item, here, depth + 1, limit, free=is_free)

    if value is None:
        return DocNode(None, place)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise place.error("Every key must be a str.")
        return DocNode({k: child(k, v) for k, v in value.items() if free or v is not None}, place)
    if isinstance(value, list | tuple):
        return DocNode([child(index, item) for index, item in enumerate(value)], place)
    if isinstance(value, float) and free and not place.path.startswith("params"):
        return DocNode(repr(value), place, bare=True)
    return DocNode(_text(value, place), place, bare=isinstance(value, int | Decimal))


def _text(value: object, place: Place) -> str:
    match value:
        case str():
            if any("\ud800" <= character <= "\udfff" for character in value):
                raise place.error("This holds half of a surrogate pair, which is not text.")
            return value
        case bool():
            return str(value).lower()
        case int() if value.bit_length() > 512:
            raise place.error("The number does not fit in 256 bits.")
        case int():
            return str(int(value))
        case Decimal():
            return str(value)
        case float():
            raise place.error(f'A float is not exact. Write "{value}" or Decimal("{value}").')
        case bytes() | bytearray():
            return to_hex(bytes(value))
        case timedelta() if not value.microseconds:
            return f"{value // timedelta(seconds=1)}s"
        case date():
            return value.isoformat()
    raise place.error(f"A job cannot hold this {type(value).__name__}.")
