"""A contract call, and the encoding of a contract's functions."""

from dataclasses import dataclass
from functools import cache

from piecework.chain.abi.artifacts import abi_of, bytecode_of
from piecework.chain.abi.codec import AbiCodec, AbiEntry, signature_hash
from piecework.protocol.ids import to_hex


@dataclass(frozen=True, slots=True)
class Call:
    to: str | None
    """None creates a contract."""
    data: bytes
    value: int = 0

    def as_request(self, sender: str) -> dict[str, str]:
        request = {"from": sender, "data": to_hex(self.data), "value": hex(self.value)}
        return request if self.to is None else {**request, "to": self.to}


class FunctionAbi:
    def __init__(self, entry: AbiEntry) -> None:
        self.selector = signature_hash(entry)[:4]
        self.inputs = AbiCodec(entry["inputs"])
        self.outputs = AbiCodec(entry["outputs"])


@cache
def functions_of(contract: str) -> dict[str, list[FunctionAbi]]:
    """Return the overloads of each of a contract's functions, by name."""
    functions: dict[str, list[FunctionAbi]] = {}
    for entry in abi_of(contract):
        if entry["type"] == "function":
            functions.setdefault(entry["name"], []).append(FunctionAbi(entry))
    return functions


def creation(contract: str, *args: object) -> Call:
    """Return the call that deploys `contract` with these constructor arguments."""
    inputs = [p for e in abi_of(contract) if e["type"] == "constructor" for p in e["inputs"]]
    return Call(None, bytecode_of(contract) + AbiCodec(inputs).encode(args))
