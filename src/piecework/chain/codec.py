"""ABI values in the package's own forms: lower-case addresses, and text that any store can hold."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from eth_abi import abi
from eth_abi.exceptions import DecodingError, EncodingError

from piecework.chain.compiled import AbiEntry, type_of
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex, to_hex

Convert = Callable[[Any], Any]


class Codec:
    """Encodes and decodes one list of ABI parameters."""

    def __init__(self, parameters: Sequence[AbiEntry]) -> None:
        self.names: list[str] = [parameter["name"] for parameter in parameters]
        self._types = [type_of(parameter) for parameter in parameters]
        # eth-abi refuses a string that is not UTF-8, and spends a hash on each address.
        self._raw_types = [
            name.replace("string", "bytes").replace("address", "uint160") for name in self._types
        ]
        whole = {"type": "tuple", "components": parameters}
        self._to_abi = _converter(whole, _argument)
        self._from_abi = _converter(whole, _result)

    def encode(self, values: Sequence[object]) -> bytes:
        try:
            return abi.encode(self._types, self._to_abi(values))
        except (EncodingError, ValueError) as error:
            raise InvalidInput(f"A value does not fit the contract's types: {error}") from None

    def decode(self, data: bytes) -> tuple[Any, ...]:
        """Raises ValueError for data of another shape."""
        try:
            values: tuple[Any, ...] = self._from_abi(abi.decode(self._raw_types, data))
        except (DecodingError, OverflowError) as error:
            raise ValueError(str(error)) from None
        return values


def _converter(parameter: AbiEntry, for_leaf: Callable[[str], Convert]) -> Convert:
    """A function that converts every leaf of a value of this type."""
    name = parameter["type"]
    if array := re.fullmatch(r"(.*)\[\d*\]", name):
        item = _converter({**parameter, "type": array[1]}, for_leaf)
        return lambda values: tuple(map(item, values))
    if name == "tuple":
        fields = [_converter(field, for_leaf) for field in parameter["components"]]
        return lambda values: tuple([f(value) for f, value in zip(fields, values, strict=True)])
    return for_leaf(name)


def _argument(type_name: str) -> Convert:
    if type_name == "bytes32":  # Job ids are 0x strings everywhere else.
        return lambda value: from_hex(value) if isinstance(value, str) else value
    return _unchanged


def _result(type_name: str) -> Convert:
    if type_name == "address":
        return lambda number: to_hex(number.to_bytes(20))
    if type_name == "string":  # PostgreSQL cannot store NUL.
        return lambda raw: raw.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value
