"""What `Database` needs from SQLite and from PostgreSQL, and how either can fail."""

from typing import Protocol

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from piecework.protocol.errors import PieceworkError


class StoreError(PieceworkError):
    """The database cannot be used."""


class DatabaseUnavailable(StoreError):
    """The database cannot be used now: it is away, too slow, read-only or out of disk.

    A write that fails so was made whole or not at all, and the caller cannot tell which.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(f"The node's database is unavailable: {reason}.")
        self.reason = reason


class DatabaseBackend(Protocol):
    engine: Engine

    def begin(self, db: Connection, *, writing: bool) -> None:
        """A read sees one snapshot. A write sees every write before it, and runs alone."""

    def check_before_commit(self, db: Connection) -> None: ...

    def reason_for(self, error: DBAPIError) -> str:
        """In one line, with no password and nothing that was being stored."""

    def is_outage(self, error: DBAPIError) -> bool:
        """Whether the cause is outside the node, and may pass."""

    def is_worth_repeating(self, error: DBAPIError) -> bool:
        """Whether the same transaction is likely to succeed at once."""

    def is_out_of_reach(self, error: DBAPIError) -> bool:
        """Whether every other transaction would now wait, and fail, as this one did."""
