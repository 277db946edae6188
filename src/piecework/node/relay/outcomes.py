"""How a relayed operation can end.

`stored_name` is the outcome's name in bus messages and, in lower case, its metric label.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

from piecework.chain.abi.artifacts import error_name


@dataclass(frozen=True)
class OpMined:
    stored_name: ClassVar = "Landed"
    tx_hash: str
    block: int


@dataclass(frozen=True)
class OpReverted:
    """The contract reverts the operation, or skips its line in a batch."""

    stored_name: ClassVar = "Declined"
    reason: str
    raw: bytes | None = None
    message: str | None = None

    @classmethod
    def from_revert(cls, data: bytes, message: str | None = None) -> Self:
        name = error_name(data)
        return cls(name) if name else cls("unknown", data, message)


@dataclass(frozen=True)
class OpDropped:
    """The node gave up before anything was broadcast."""

    stored_name: ClassVar = "Unsent"
    code: str
    message: str


OpOutcome = OpMined | OpReverted | OpDropped
