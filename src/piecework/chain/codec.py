"""ABI values in the package's own forms: lower-case addresses, and text that any store can hold.

Every log and every relayed line passes through here, and eth-abi took most of the indexer's time.
So each type is turned once into a pair of small functions. Tests hold them equal to eth-abi.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from piecework.chain.compiled import AbiEntry
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex

_WORD = 32
_ADDRESS_PADDING = bytes(12)


class _Type(NamedTuple):
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes, int], Any]
    """The value that starts at that offset. Its caller has checked that `size` bytes are there."""
    size: int | None = _WORD
    """None if it depends on the value."""


class Codec:
    """Encodes and decodes one list of ABI parameters."""

    def __init__(self, parameters: Sequence[AbiEntry]) -> None:
        self.names: list[str] = [parameter["name"] for parameter in parameters]
        self._encode, self._decode, _ = _tuple([_type_of(parameter) for parameter in parameters])

    def encode(self, values: Sequence[object]) -> bytes:
        try:
            return self._encode(values)
        except (ValueError, TypeError, AttributeError) as error:
            raise InvalidInput(f"A value does not fit the contract's types: {error}") from None

    def decode(self, data: bytes) -> tuple[Any, ...]:
        """Raises ValueError for data of another shape."""
        values: tuple[Any, ...] = self._decode(data, 0)
        return values


def _type_of(parameter: AbiEntry) -> _Type:
    name: str = parameter["type"]
    if array := re.fullmatch(r"(.*)\[(\d*)\]", name):
        item = _type_of({**parameter, "type": array[1]})
        return _tuple([item] * int(array[2])) if array[2] else _list(item)
    if integer := re.fullmatch(r"(u?)int(\d+)", name):
        return _integer(int(integer[2]), signed=not integer[1])
    if fixed := re.fullmatch(r"bytes(\d+)", name):
        return _fixed_bytes(int(fixed[1]))
    if name == "tuple":
        return _tuple([_type_of(field) for field in parameter["components"]])
    return _SIMPLE[name]


def _tuple(fields: Sequence[_Type]) -> _Type:
    """A head with each field of fixed size in place, and for each other its offset."""
    readers, head_size = [], 0
    for field in fields:
        readers.append((field.decode, head_size, field.size is None))
        head_size += field.size or _WORD

    def encode(values: Sequence[Any]) -> bytes:
        head, tail, offset = [], [], head_size
        for (encode_field, _, size), value in zip(fields, values, strict=True):
            encoded = encode_field(value)
            if size is None:
                head.append(offset.to_bytes(_WORD))
                tail.append(encoded)
                offset += len(encoded)
            else:
                head.append(encoded)
        return b"".join(head + tail)

    def decode(data: bytes, start: int) -> tuple[Any, ...]:
        _require(data, start + head_size)
        values = []
        for read, place, in_tail in readers:
            at = start + place
            if in_tail:
                at = start + int.from_bytes(data[at : at + _WORD])
            values.append(read(data, at))
        return tuple(values)

    return _Type(encode, decode, head_size if all(field.size for field in fields) else None)


def _list(item: _Type) -> _Type:
    def encode(values: Sequence[Any]) -> bytes:
        return len(values).to_bytes(_WORD) + _tuple([item] * len(values)).encode(values)

    def decode(data: bytes, at: int) -> Any:
        length = int.from_bytes(data[at : at + _WORD])
        _require(data, at + _WORD + length * _WORD)
        return _tuple([item] * length).decode(data, at + _WORD)

    return _Type(encode, decode, None)


def _integer(bits: int, *, signed: bool) -> _Type:
    least = -(2 ** (bits - 1)) if signed else 0
    most, from_bytes = least + 2**bits - 1, int.from_bytes

    def encode(value: int) -> bytes:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return value.to_bytes(_WORD, signed=signed)

    def decode(data: bytes, at: int) -> int:
        value = from_bytes(data[at : at + _WORD], signed=signed)
        if not least <= value <= most:
            raise ValueError(f"a number is wider than {bits} bits")
        return value

    return _Type(encode, decode)


def _fixed_bytes(size: int) -> _Type:
    def encode(value: Any) -> bytes:
        if size == _WORD and isinstance(value, str):  # Job ids are 0x strings everywhere else.
            value = from_hex(value)
        if len(value) > size:
            raise ValueError(f"expected at most {size} bytes")
        return bytes(value + bytes(_WORD - len(value)))

    def decode(data: bytes, at: int) -> bytes:
        if size < _WORD and any(data[at + size : at + _WORD]):
            raise ValueError(f"a value is longer than {size} bytes")
        return data[at : at + size]

    return _Type(encode, decode)


def _encode_address(value: str) -> bytes:
    if len(address := from_hex(value)) != 20:
        raise ValueError("expected an address of 20 bytes")
    return _ADDRESS_PADDING + address


def _decode_address(data: bytes, at: int) -> str:
    if not data.startswith(_ADDRESS_PADDING, at):
        raise ValueError("an address is longer than 20 bytes")
    return "0x" + data[at + 12 : at + _WORD].hex()


def _encode_bool(value: bool) -> bytes:
    if not isinstance(value, bool):
        raise ValueError("expected true or false")
    return value.to_bytes(_WORD)


def _encode_bytes(value: bytes) -> bytes:
    return len(value).to_bytes(_WORD) + value + bytes(-len(value) % _WORD)


def _decode_bytes(data: bytes, at: int) -> bytes:
    end = at + _WORD + int.from_bytes(data[at : at + _WORD])
    _require(data, end)
    return data[at + _WORD : end]


def _decode_string(data: bytes, at: int) -> str:
    # PostgreSQL cannot store NUL.
    text = _decode_bytes(data, at).decode(errors="replace")
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _require(data: bytes, size: int) -> None:
    if len(data) < size:
        raise ValueError(f"the data ends after {len(data)} bytes, within a value")


_BIT = _integer(1, signed=False)
_SIMPLE = {
    "address": _Type(_encode_address, _decode_address),
    "bool": _Type(_encode_bool, lambda data, at: bool(_BIT.decode(data, at))),
    "bytes": _Type(_encode_bytes, _decode_bytes, None),
    "string": _Type(lambda text: _encode_bytes(text.encode()), _decode_string, None),
}
