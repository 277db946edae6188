"""ABI values in the package's own forms: lower-case addresses, and text that any store can hold.

Every log and every relayed line passes through here, and eth-abi took most of the indexer's time.
So each type is turned once into a few small functions. Tests hold them equal to eth-abi.
"""

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex, keccak, to_hex

AbiEntry = dict[str, Any]

_WORD = 32
_UNSIGNED_LAYOUTS = {8: "31xB", 16: "30xH", 32: "28xI", 64: "24xQ"}


class _Static(NamedTuple):
    """A type of fixed size, which stands in the head of its tuple."""

    encode: Callable[[Any], bytes]
    layout: str
    """A format of `struct` that gives one value."""
    convert: Callable[[Any], Any] | None = None


class _Dynamic(NamedTuple):
    """A type that stands in the tail, with its offset in the head."""

    encode: Callable[[Any], bytes]
    read: Callable[[bytes, int], Any]
    layout: str = _UNSIGNED_LAYOUTS[64]


_Type = _Static | _Dynamic


class AbiCodec:
    """Encodes and decodes one list of ABI parameters."""

    def __init__(self, parameters: Sequence[AbiEntry], topics: int = 0) -> None:
        """In a log, the first `topics` parameters stand before the data that offsets count from."""
        self.names: list[str] = [parameter["name"] for parameter in parameters]
        self._whole = _Tuple([_type_of(parameter) for parameter in parameters], topics * _WORD)

    def encode(self, values: Sequence[object]) -> bytes:
        try:
            return self._whole.encode(values)
        except (ValueError, TypeError, AttributeError) as error:
            raise InvalidInput(f"A value does not fit the contract's types: {error}") from None

    def decode(self, data: bytes) -> tuple[Any, ...]:
        """Return the values in `data`. Raises ValueError for data of another shape."""
        return self._whole.read(data)


def canonical_type(parameter: AbiEntry) -> str:
    """Return the canonical type, with tuples spelled out."""
    name: str = parameter["type"]
    if not name.startswith("tuple"):
        return name
    return f"({','.join(map(canonical_type, parameter['components']))}){name.removeprefix('tuple')}"


def signature_hash(entry: AbiEntry) -> bytes:
    return keccak(f"{entry['name']}({','.join(map(canonical_type, entry['inputs']))})".encode())


class _Tuple:
    def __init__(self, fields: Sequence[_Type], origin: int = 0) -> None:
        self._fields = fields
        self._origin = origin
        self._head = struct.Struct(">" + "".join(field.layout for field in fields))
        numbered = list(enumerate(fields))
        self._converts = [
            (n, f.convert) for n, f in numbered if isinstance(f, _Static) and f.convert
        ]
        self._tails = [(n, f.read) for n, f in numbered if isinstance(f, _Dynamic)]

    def as_type(self) -> _Type:
        if self._tails:
            return _Dynamic(self.encode, self.read)
        return _Static(self.encode, f"{self._head.size}s", self.read)

    def encode(self, values: Sequence[Any]) -> bytes:
        parts = [field.encode(value) for field, value in zip(self._fields, values, strict=True)]
        offset = self._head.size - self._origin
        for number, _ in self._tails:
            parts.append(parts[number])
            parts[number] = offset.to_bytes(_WORD)
            offset += len(parts[-1])
        return b"".join(parts)

    def read(self, data: bytes, start: int = 0) -> tuple[Any, ...]:
        try:
            values = [*self._head.unpack_from(data, start)]
        except (struct.error, OverflowError):
            raise _cut_short() from None
        # Packing writes zeros for the padding that unpacking skipped.
        if not data.startswith(self._head.pack(*values), start):
            raise ValueError("a value is wider than its type")
        for number, convert in self._converts:
            values[number] = convert(values[number])
        for number, read in self._tails:
            values[number] = read(data, start + self._origin + values[number])
        return tuple(values)


def _type_of(parameter: AbiEntry) -> _Type:
    name: str = parameter["type"]
    if array := re.fullmatch(r"(.*)\[(\d*)\]", name):
        item = _type_of({**parameter, "type": array[1]})
        return _Tuple([item] * int(array[2])).as_type() if array[2] else _list(item)
    if integer := re.fullmatch(r"(u?)int(\d+)", name):
        return _integer(int(integer[2]), signed=not integer[1])
    if fixed := re.fullmatch(r"bytes(\d+)", name):
        return _fixed_bytes(int(fixed[1]))
    if name == "tuple":
        return _Tuple([_type_of(field) for field in parameter["components"]]).as_type()
    return _SIMPLE[name]


def _list(item: _Type) -> _Dynamic:
    def encode(values: Sequence[Any]) -> bytes:
        return len(values).to_bytes(_WORD) + _Tuple([item] * len(values)).encode(values)

    def read(data: bytes, at: int) -> tuple[Any, ...]:
        length = int.from_bytes(data[at : at + _WORD])
        if at + _WORD + length * _WORD > len(data):
            raise _cut_short()
        return _Tuple([item] * length).read(data, at + _WORD)

    return _Dynamic(encode, read)


def _integer(bits: int, *, signed: bool) -> _Static:
    least = -(2 ** (bits - 1)) if signed else 0
    most = least + 2**bits - 1

    def encode(value: int) -> bytes:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return value.to_bytes(_WORD, signed=signed)

    def from_signed(word: bytes) -> int:
        if not least <= (value := int.from_bytes(word, signed=True)) <= most:
            raise ValueError("a value is wider than its type")
        return value

    if signed:
        return _Static(encode, "32s", from_signed)
    if bits in _UNSIGNED_LAYOUTS:
        return _Static(encode, _UNSIGNED_LAYOUTS[bits])
    return _Static(encode, f"{_WORD - bits // 8}x{bits // 8}s", int.from_bytes)


def _fixed_bytes(size: int) -> _Static:
    def encode(value: bytes | str) -> bytes:
        if size == _WORD and isinstance(value, str):  # Job ids are 0x strings everywhere else.
            value = from_hex(value)
        if isinstance(value, str) or len(value) > size:
            raise ValueError(f"expected at most {size} bytes")
        return value + bytes(_WORD - len(value))

    return _Static(encode, f"{size}s{_WORD - size}x")


def _encode_address(value: str) -> bytes:
    if len(address := from_hex(value)) != 20:
        raise ValueError("expected an address of 20 bytes")
    return bytes(12) + address


def _encode_bool(value: bool) -> bytes:
    if not isinstance(value, bool):
        raise ValueError("expected true or false")
    return value.to_bytes(_WORD)


def _encode_bytes(value: bytes) -> bytes:
    return len(value).to_bytes(_WORD) + value + bytes(-len(value) % _WORD)


def _read_bytes(data: bytes, at: int) -> bytes:
    end = at + _WORD + int.from_bytes(data[at : at + _WORD])
    if end > len(data):
        raise _cut_short()
    return data[at + _WORD : end]


def _read_string(data: bytes, at: int) -> str:
    text = _read_bytes(data, at).decode(errors="replace")
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")  # PostgreSQL cannot store NUL.


def _cut_short() -> ValueError:
    return ValueError("the data ends within a value")


_SIMPLE: dict[str, _Type] = {
    "address": _Static(_encode_address, "12x20s", to_hex),
    "bool": _Static(_encode_bool, "31x?"),
    "bytes": _Dynamic(_encode_bytes, _read_bytes),
    "string": _Dynamic(lambda text: _encode_bytes(text.encode()), _read_string),
}
