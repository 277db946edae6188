"""Login nonces and session tokens: secrets that stand for an address until they expire."""

import hashlib
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from piecework.node.store.schema import credentials

_NS = 10**9


@dataclass(frozen=True)
class Kind:
    name: str
    prefix: str
    lifetime_secs: int
    most_per_address: int


NONCE = Kind("nonce", "", 300, 16)
SESSION = Kind("session", "vorq_sess_", 86_400, 32)


@dataclass(frozen=True)
class Holder:
    address: str
    is_provider: bool = False


def issue(db: Connection, kind: Kind, holder: Holder) -> tuple[str, int]:
    """A new secret and its expiry. The address's oldest gives way if it has too many."""
    secret = kind.prefix + secrets.token_hex(24)
    expires_at_ns = time.time_ns() + kind.lifetime_secs * _NS
    row = {"secret_hash": _hash(secret), "kind": kind.name, "expires_at_ns": expires_at_ns}
    db.execute(insert(credentials), row | vars(holder))

    surplus = (
        select(credentials.c.secret_hash)
        .filter_by(address=holder.address, kind=kind.name)
        .order_by(credentials.c.expires_at_ns.desc())
        .offset(kind.most_per_address)
    )
    db.execute(delete(credentials).where(credentials.c.secret_hash.in_(surplus)))
    return secret, expires_at_ns // _NS


def holder_of(db: Connection, kind: Kind, secret: str) -> Holder | None:
    query = select(credentials).filter_by(secret_hash=_hash(secret), kind=kind.name)
    row = db.execute(query.where(credentials.c.expires_at_ns > time.time_ns())).first()
    return None if row is None else Holder(row.address, row.is_provider)


def spend(db: Connection, kind: Kind, secret: str) -> Holder | None:
    holder = holder_of(db, kind, secret)
    db.execute(delete(credentials).filter_by(secret_hash=_hash(secret), kind=kind.name))
    return holder


def remove_expired(db: Connection) -> None:
    db.execute(delete(credentials).where(credentials.c.expires_at_ns <= time.time_ns()))


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
