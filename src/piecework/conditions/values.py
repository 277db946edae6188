"""The types of the language's 256-bit words, and their formatting."""

import json
from enum import StrEnum

from piecework.conditions.program import short_text, signed
from piecework.protocol.money import format_amount

ONE = 10**18
MAX_UINT = 2**256 - 1
MAX_INT = 2**255 - 1
MIN_INT = -(2**255)


class Type(StrEnum):
    UINT = "uint"
    INT = "int"
    DECIMAL = "decimal"
    BOOL = "bool"
    ADDRESS = "address"
    BYTES32 = "bytes32"
    STRING = "string"


def format_value(word: int, kind: Type) -> str:
    match kind:
        case Type.INT:
            return str(signed(word))
        case Type.DECIMAL:
            return format_decimal(signed(word))
        case Type.BOOL if word < 2:
            return "true" if word else "false"
        case Type.ADDRESS:
            return f"0x{word:040x}"
        case Type.STRING if (text := short_text(word)) is not None:
            return format_text(text)
        case Type.BYTES32 | Type.STRING:
            return f"0x{word:064x}"
    return str(word)


def format_decimal(scaled: int) -> str:
    return "-" * (scaled < 0) + format_amount(abs(scaled), 18)


def format_text(text: bytes) -> str:
    """Return `text` in quotes, with control characters escaped."""
    quoted = json.dumps(text.decode(errors="replace"), ensure_ascii=False)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in quoted)
