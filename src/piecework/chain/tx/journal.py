"""The write-ahead journal: what the sender records before it broadcasts."""

import json
from typing import Annotated, Any, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field

from piecework.chain.tx.policy import GasFees
from piecework.protocol.errors import PieceworkError
from piecework.runtime.state import check_format

FORMAT = 1


class JournalError(PieceworkError):
    """The journal holds something that this sender must not act on."""


class Journal(Protocol):
    """Opaque text records under names that the sender chooses, of at most 64 characters."""

    async def load(self) -> dict[str, str]: ...

    async def save(self, key: str, record: str) -> None:
        """Add or replace a record, durably by the time of return."""

    async def delete(self, key: str) -> None:
        """Remove a record, if it is there."""


class MemoryJournal:
    """A journal in memory, for commands that wait for their transactions and then exit."""

    def __init__(self) -> None:
        self._records: dict[str, str] = {}

    async def load(self) -> dict[str, str]:
        return dict(self._records)

    async def save(self, key: str, record: str) -> None:
        self._records[key] = record

    async def delete(self, key: str) -> None:
        self._records.pop(key, None)


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")


class TxReceipt(_Model):
    tx_hash: str
    block: int
    block_hash: str
    gas_used: int
    success: bool
    logs: list[dict[str, Any]]
    contract_address: str | None = None
    fee: int = 0
    """The wei that it cost, with a rollup's charge for data."""
    gas_for_data: int = 0
    """The part of `gas_used` that is such a charge, as on Arbitrum."""


class Version(_Model):
    """One signing of a record's nonce. Signatures are deterministic, so its bytes are not kept."""

    tx_hash: str
    fees: GasFees
    gives_up_because: str | None = None
    """Set on a version that does nothing but use the nonce, so that no other can be mined."""


class TxRecord(_Model):
    format: int = FORMAT
    chain_id: int
    sender: str
    key: str | None
    """The caller's name for the send. None once nobody will ask about it."""
    to: str | None
    data: Annotated[bytes, Field(repr=False)]
    value: int
    gas: int
    nonce: int
    versions: tuple[Version, ...] = ()
    signed_in_block: int = 0
    fills_gap: bool = False
    final_receipt: TxReceipt | None = None
    rejection: str | None = None

    @property
    def newest(self) -> Version:
        """The newest version that makes the call."""
        return next(each for each in reversed(self.versions) if each.gives_up_because is None)

    @property
    def is_closed(self) -> bool:
        return self.final_receipt is not None or self.rejection is not None

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            check_format(
                "The transaction journal", json.loads(text)["format"], FORMAT, JournalError
            )
            return cls.model_validate_json(text)
        except (ValueError, KeyError, TypeError):
            raise JournalError(
                "The transaction journal holds a damaged record: restore it from a backup."
            ) from None
