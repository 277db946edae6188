"""What `Database` needs from SQLite and from PostgreSQL, and how either can fail."""

from typing import Protocol

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from piecework.protocol.errors import PieceworkError


class StoreError(PieceworkError):
    """The database cannot be used."""


class DatabaseUnavailable(StoreError):
    """The database cannot be used now: it is down, too slow, read-only or out of disk.

    Such a write was committed whole or not at all, and the caller cannot tell which.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(f"The node's database is unavailable: {reason}.")
        self.reason = reason


class DatabaseBackend(Protocol):
    """What differs between the two databases."""

    engine: Engine

    def begin(self, db: Connection, *, writing: bool) -> None:
        """Start a transaction. A read sees one snapshot, and writes are serialized."""

    def check_before_commit(self, db: Connection) -> None: ...

    def reason_for(self, error: DBAPIError) -> str:
        """Return the cause in one line, with no password and no stored data."""

    def is_outage(self, error: DBAPIError) -> bool:
        """Return whether the cause is outside the node, and may pass."""

    def is_retryable(self, error: DBAPIError) -> bool:
        """Return whether the same transaction is likely to succeed at once."""

    def is_unreachable(self, error: DBAPIError) -> bool:
        """Return whether every other transaction would now wait, and fail, as this one did."""
