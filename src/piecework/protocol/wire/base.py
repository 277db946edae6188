"""The base model and the field types of the API's JSON bodies.

In Python an amount is an integer of atomic units and a signature is bytes. `from_wire` and
`to_wire` translate, and need the token's decimals to do it.
"""

import base64
import re
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationInfo,
    WithJsonSchema,
)

from piecework.protocol.ids import CID_PATTERN, from_hex, to_hex
from piecework.protocol.money import AMOUNT_PATTERN, format_amount, parse_amount

MAX_JSON_INT = 2**53 - 1
# Larger payloads go through `POST /v1/files`. In base64, this much just fits a 20 MiB body.
MAX_INLINE_BYTES = 15_679_488
MAX_OPS_BODY = 20 * 2**20
MAX_OPS = 1000
MAX_WAIT_SECS = 60
# Blobs up to this size can be fetched many at a time.
MAX_SMALL_BLOB_BYTES = 32 * 2**10
MAX_BLOBS = 128

_KEY_PATTERN = "^[0-9a-fA-F]{64}$"


class Wire(BaseModel):
    model_config = ConfigDict(
        frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def from_wire(cls, data: Any, decimals: int) -> Self:
        """Read parsed JSON. Unknown fields are ignored."""
        return cls.model_validate(data, context={"decimals": decimals})

    def to_wire(self, decimals: int, *, exclude_none: bool = False) -> dict[str, Any]:
        context = {"decimals": decimals}
        return self.model_dump(mode="json", context=context, exclude_none=exclude_none)


def _read_amount(value: Any, info: ValidationInfo) -> Any:
    if info.context is None:
        return value
    if not isinstance(value, str):
        raise ValueError('an amount is a string of whole tokens, like "0.03"')
    return parse_amount(value, info.context["decimals"])


def _write_amount(value: int, info: SerializationInfo) -> str:
    assert info.context is not None, "amounts are written through to_wire"
    return format_amount(value, info.context["decimals"])


def _read_base64(value: Any) -> Any:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


def _hex_pattern(size: int | None) -> str:
    return "^0x([0-9a-fA-F]{2})*$" if size is None else f"^0x[0-9a-fA-F]{{{2 * size}}}$"


def _hex_reader(size: int | None, *, as_bytes: bool) -> BeforeValidator:
    # A repeated group would take the regex engine's memory for each byte that it matches.
    pattern = re.compile("0x[0-9a-fA-F]*" if size is None else _hex_pattern(size))
    expected = "hex bytes" if size is None else f"{2 * size} hex digits"

    def read(value: Any) -> str | bytes:
        text = to_hex(value) if isinstance(value, bytes) else value
        if not (isinstance(text, str) and len(text) % 2 == 0 and pattern.fullmatch(text)):
            raise ValueError(f"expected 0x and {expected}")
        return from_hex(text) if as_bytes else text.lower()

    return BeforeValidator(read)


def _read_key(value: Any) -> bytes:
    text = value.hex() if isinstance(value, bytes) else value
    if not (isinstance(text, str) and re.fullmatch(_KEY_PATTERN, text)):
        raise ValueError("expected 64 hex digits, without 0x")
    return bytes.fromhex(text)


def _string_schema(pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "pattern": pattern})


_AS_HEX = PlainSerializer(to_hex, when_used="json")

Int = Annotated[int, Field(strict=True, ge=0, le=MAX_JSON_INT)]
Uint32 = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
Flag = Annotated[bool, Field(strict=True)]

_AMOUNT = (
    BeforeValidator(_read_amount),
    PlainSerializer(_write_amount, when_used="json"),
    _string_schema(AMOUNT_PATTERN),
)
Amount = Annotated[int, Field(strict=True, ge=0, lt=2**256), *_AMOUNT]
Rate = Annotated[int, Field(strict=True, ge=0, lt=2**128), *_AMOUNT]

Address = Annotated[str, _hex_reader(20, as_bytes=False), _string_schema(_hex_pattern(20))]
Hash = Annotated[str, _hex_reader(32, as_bytes=False), _string_schema(_hex_pattern(32))]
Bytes32 = Annotated[
    bytes, _hex_reader(32, as_bytes=True), _AS_HEX, _string_schema(_hex_pattern(32))
]
Signature = Annotated[
    bytes, _hex_reader(65, as_bytes=True), _AS_HEX, _string_schema(_hex_pattern(65))
]
HexBytes = Annotated[
    bytes, _hex_reader(None, as_bytes=True), _AS_HEX, _string_schema(_hex_pattern(None))
]
PublicKey = Annotated[
    bytes,
    BeforeValidator(_read_key),
    PlainSerializer(lambda key: key.hex(), when_used="json"),
    _string_schema(_KEY_PATTERN),
]
Base64 = Annotated[
    bytes,
    BeforeValidator(_read_base64),
    PlainSerializer(lambda data: base64.b64encode(data).decode(), when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]
Cid = Annotated[str, Field(pattern=CID_PATTERN)]


class Indexed(Wire):
    as_of_block: int
    """The last block that the node has indexed."""


class Problem(Wire):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Wire):
    error: Problem
