"""Functions as Foundry's `cast` writes them: `balanceOf(address)(uint256)`, names optional."""

import re
from dataclasses import dataclass, replace

from piecework.conditions.source.document import quote, suggestion
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import keccak

WORD = 32
_MAX_LENGTH = 2_000
_MAX_DEPTH = 8
_ALIASES = {"uint": "uint256", "int": "int256"}
_ELEMENTARY = {
    "address": ("address", 160),
    "bool": ("bool", 1),
    "string": ("string", 0),
    "bytes": ("bytes", 0),
    **{f"uint{8 * n}": ("uint", 8 * n) for n in range(1, 33)},
    **{f"int{8 * n}": ("int", 8 * n) for n in range(1, 33)},
    **{f"bytes{n}": ("bytes", 8 * n) for n in range(1, 33)},
}
_LOCATIONS = ("memory", "calldata", "payable")
_MODIFIERS = ("external", "public", "view", "pure", "payable", "nonpayable", "returns")
_IDENTIFIER = r"[A-Za-z_$][A-Za-z0-9_$]*"


@dataclass(frozen=True, slots=True)
class AbiType:
    kind: str  # uint, int, address, bool, bytes, string, array or tuple
    bits: int = 0  # zero for `bytes` and `string`
    members: tuple["AbiType", ...] = ()  # an array has one
    length: int | None = None  # of a fixed array
    name: str = ""

    def __str__(self) -> str:
        if self.kind == "tuple":
            return f"({','.join(map(str, self.members))})"
        if self.kind == "array":
            return f"{self.members[0]}[{self.length or ''}]"
        if self.kind in ("uint", "int"):
            return f"{self.kind}{self.bits}"
        return f"bytes{self.bits // 8 or ''}" if self.kind == "bytes" else self.kind

    @property
    def dynamic(self) -> bool:
        if self.kind in ("bytes", "string"):
            return not self.bits
        if self.kind == "array" and self.length is None:
            return True
        return any(member.dynamic for member in self.members)

    @property
    def head_size(self) -> int:
        if self.dynamic or self.bits:
            return WORD
        return sum(member.head_size for member in self.members) * (self.length or 1)


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    inputs: AbiType
    outputs: AbiType

    def __str__(self) -> str:
        return f"{self.name}{self.inputs}"

    @property
    def selector(self) -> bytes:
        return keccak(str(self).encode())[:4]


def parse_function(text: str) -> Function:
    if len(text) > _MAX_LENGTH:
        raise InvalidInput(f"A function is at most {_MAX_LENGTH:,} characters long.")
    tokens = _Tokens(text)
    tokens.skip("function")
    name = tokens.identifier()
    if not name:
        raise tokens.malformed()
    inputs = tokens.members(0)
    tokens.skip(*_MODIFIERS)
    outputs = tokens.members(0) if tokens.peek() else AbiType("tuple")
    if tokens.peek():
        raise tokens.malformed()
    return Function(name, inputs, outputs)


def parse_type(text: str) -> AbiType:
    name = _ALIASES.get(text, text)
    if name not in _ELEMENTARY:
        hint = suggestion(text, ("uint256", "int256", "address", "bool", "bytes32", "string"))
        raise InvalidInput(f"{quote(text)} is not an ABI type.{hint}")
    return AbiType(*_ELEMENTARY[name])


class _Tokens:
    def __init__(self, text: str):
        self._text = text
        self._left = re.findall(rf"{_IDENTIFIER}|\[\s*[0-9]*\s*\]|\S", text)[::-1]

    def peek(self) -> str:
        return self._left[-1] if self._left else ""

    def take(self, token: str) -> bool:
        return self.peek() == token and bool(self._left.pop())

    def skip(self, *words: str) -> None:
        while self.peek() in words:
            self._left.pop()

    def identifier(self) -> str:
        return self._left.pop() if re.fullmatch(_IDENTIFIER, self.peek()) else ""

    def malformed(self) -> InvalidInput:
        return InvalidInput(
            f"{quote(self._text)} is not a function, like transfer(address,uint256) or, with its "
            "result, balanceOf(address)(uint256)."
        )

    def members(self, depth: int) -> AbiType:
        if not self.take("("):
            raise self.malformed()
        members: list[AbiType] = []
        while not self.take(")"):
            if members and not self.take(","):
                raise self.malformed()
            members.append(self._member(depth + 1))
        if depth and not members:
            raise self.malformed()
        return AbiType("tuple", members=tuple(members))

    def _member(self, depth: int) -> AbiType:
        self._within_limit(depth)
        self.take("tuple")
        if self.peek() == "(":
            member = self.members(depth)
        elif word := self.identifier():
            member = parse_type(word)
        else:
            raise self.malformed()
        while self.peek().endswith("]") and self.peek() != "]":
            self._within_limit(depth := depth + 1)
            length = self._left.pop()[1:-1].strip()
            if length and not 0 < int(length) < 2**16:
                raise InvalidInput("A fixed array's length is from 1 to 65,535.")
            member = AbiType("array", members=(member,), length=int(length) if length else None)
        self.skip(*_LOCATIONS)
        name = self.identifier()
        if name in _ELEMENTARY:
            raise InvalidInput(f"A comma is missing between {member} and {name}.")
        return replace(member, name=name)

    def _within_limit(self, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise InvalidInput(f"Types are nested more than {_MAX_DEPTH} deep, which is the limit.")
