"""The compiled contracts in `chain/artifacts`, by name, and the decoding of their reverts."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from piecework.chain.abi.codec import AbiEntry, signature_hash
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import from_hex, keccak

_FOLDER = Path(__file__).parents[1] / "artifacts"
_ERROR_STRING = keccak(b"Error(string)")[:4]


def abi_of(contract: str) -> list[AbiEntry]:
    abi: list[AbiEntry] = _artifact(contract)["abi"]
    return abi


def bytecode_of(contract: str) -> bytes:
    return from_hex(_artifact(contract)["bytecode"])


def runtime_of(contract: str) -> bytes:
    """Return the code that stays on chain. Its immutables follow it there."""
    return from_hex(_artifact(contract)["runtime"])


def standard_input_of(contract: str) -> dict[str, Any]:
    """Return the compiler's standard JSON input, with every source."""
    sources: dict[str, Any] = _artifact(contract)["standard_input"]
    return sources


def error_name(data: bytes) -> str | None:
    """Return the name of the custom error that `data` starts with, if an artifact has it."""
    return _error_names().get(data[:4])


def revert_reason(data: bytes) -> str | None:
    """Return a custom error's name, or the text of an `Error(string)`, even a truncated one."""
    if data[:4] != _ERROR_STRING:
        return error_name(data)
    length = int.from_bytes(data[36:68])
    return data[68 : 68 + length].decode(errors="replace") or None


@cache
def _artifact(contract: str) -> dict[str, Any]:
    try:
        artifact: dict[str, Any] = json.loads((_FOLDER / f"{contract}.json").read_bytes())
    except FileNotFoundError:
        raise PieceworkError(
            f"The contract {contract} is not compiled: run `python scripts/compile_contracts.py`."
        ) from None
    return artifact


@cache
def _error_names() -> dict[bytes, str]:
    return {
        signature_hash(entry)[:4]: entry["name"]
        for file in _FOLDER.glob("*.json")
        for entry in abi_of(file.stem)
        if entry["type"] == "error"
    }
