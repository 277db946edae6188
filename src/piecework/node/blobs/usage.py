"""How many bytes of blobs each wallet has, and all together.

The counts change in the transaction that changes a blob's record, so a crash cannot part them.
"""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, Executable, bindparam, delete, insert, select, update

from piecework.node.blobs.tables import blob_usage
from piecework.node.db.bulk import chunks

ALL, UNFUNDED = "all", "unfunded"
# A blob's rows take space too, so a million one-byte blobs are not a megabyte.
MIN_CHARGED_BYTES = 1024

_READ = select(blob_usage).where(blob_usage.c.account.in_(bindparam("accounts", expanding=True)))
_ADD = insert(blob_usage).values(account=bindparam("name"))
_CHANGE = update(blob_usage).where(blob_usage.c.account == bindparam("name"))
_DROP = delete(blob_usage).where(blob_usage.c.account == bindparam("name"))


class Usage(NamedTuple):
    stored: int = 0
    unnamed: int = 0
    """The part of `stored` that no job, batch or automation has named."""


class Charge(NamedTuple):
    """Whom a blob counts against, and as what."""

    owner: str
    size: int
    named: bool
    funded: bool


class UsageAccounts:
    """The accounts of these owners and the totals, read once and written once."""

    def __init__(self, db: Connection, owners: Collection[str]) -> None:
        self._db = db
        accounts = {ALL, UNFUNDED, *owners}
        self._before = dict.fromkeys(accounts, Usage()) | {
            row.account: Usage(row.stored, row.unnamed)
            for some in chunks(accounts)
            for row in db.execute(_READ, {"accounts": some})
        }
        self.usage = dict(self._before)

    def move(self, old: Charge | None, new: Charge | None) -> None:
        for charge, sign in ((old, -1), (new, +1)):
            if charge is not None:
                self._add(charge, sign * max(charge.size, MIN_CHARGED_BYTES))

    def save(self) -> None:
        changed = {name: now for name, now in self.usage.items() if now != self._before[name]}
        rows: dict[Executable, list[dict[str, object]]] = {}
        for name, now in changed.items():
            step = _DROP if not now.stored else _CHANGE if self._before[name].stored else _ADD
            rows.setdefault(step, []).append({"name": name, **now._asdict()})
        for statement, some in rows.items():
            self._db.execute(statement, some)

    def _add(self, charge: Charge, size: int) -> None:
        for account in (charge.owner, ALL) if charge.funded else (charge.owner, ALL, UNFUNDED):
            usage = self.usage[account]
            unnamed = usage.unnamed if charge.named else usage.unnamed + size
            self.usage[account] = Usage(usage.stored + size, unnamed)


def usage_of(db: Connection, wallet: str) -> dict[str, Usage]:
    """Return the wallet's account, `ALL` and `UNFUNDED`."""
    return UsageAccounts(db, [wallet]).usage


def totals(db: Connection) -> Usage:
    return UsageAccounts(db, []).usage[ALL]
