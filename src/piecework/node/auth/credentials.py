"""Login nonces and session tokens: secrets that stand for an address until they expire.

Anybody can ask for a nonce for any address, so a nonce is stored only once a login has spent it.
Until then it carries its own address and expiry, under the node's key.
"""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, delete, exists, insert, select

from piecework.node.auth.tables import credentials
from piecework.node.market.tables import owner_totals

NONCE_SECS, SESSION_SECS = 300, 86_400
MAX_SESSIONS_PER_WALLET = 32
MAX_UNKNOWN_WALLET_SESSIONS = 100_000
_NS = 10**9
_NEVER = 2**63 - 1
_SESSION, _SPENT_NONCE, _NONCE_KEY = "session", "spent nonce", "nonce key"
_NEWEST_SESSIONS = (
    select(credentials.c.secret_hash)
    .filter_by(kind=_SESSION)
    .order_by(credentials.c.expires_at_ns.desc())
)
_OWNER = (
    select(credentials.c.address, credentials.c.is_provider)
    .filter_by(secret_hash=bindparam("hash"), kind=_SESSION)
    .where(credentials.c.expires_at_ns > bindparam("now"))
)


@dataclass(frozen=True)
class SessionOwner:
    """The wallet that a session stands for."""

    address: str
    is_provider: bool = False


def nonce_key(db: Connection) -> bytes:
    """Return the nonces' HMAC key. It is stored, so that any process accepts any other's nonces."""
    key: bytes | None = db.scalar(select(credentials.c.secret_hash).filter_by(kind=_NONCE_KEY))
    if key is None:
        key = secrets.token_bytes(32)
        _add(db, key, _NONCE_KEY, SessionOwner(""), _NEVER)
    return key


def new_nonce(key: bytes, address: str) -> tuple[str, int]:
    """Return a nonce and its expiry."""
    expires_at = time.time_ns() // _NS + NONCE_SECS
    text = f"{address[2:]}{expires_at:010x}{secrets.token_hex(8)}"
    return text + _tag(key, text), expires_at


def nonce_address(db: Connection, key: bytes, nonce: str) -> str | None:
    """Return the address that the nonce was issued to, unless it is unknown, spent or expired."""
    text, tag = nonce[:-32], nonce[-32:]
    if not (nonce.isascii() and hmac.compare_digest(tag, _tag(key, text))):
        return None
    if int(text[40:50], 16) * _NS <= time.time_ns() or _is_spent(db, nonce):
        return None
    return f"0x{text[:40]}"


def spend(db: Connection, nonce: str) -> bool:
    """Mark the nonce as spent, or return False if it already is."""
    if _is_spent(db, nonce):
        return False
    # For longer than it lasts, since the processes' clocks may differ.
    _add(db, _hash(nonce), _SPENT_NONCE, SessionOwner(""), time.time_ns() + 2 * NONCE_SECS * _NS)
    return True


def open_session(db: Connection, nonce: str, owner: SessionOwner) -> tuple[str, int] | None:
    """Return a token and its expiry, or None if the nonce is spent. May evict the oldest."""
    if not spend(db, nonce):
        return None
    now = time.time_ns()
    token, expires_at_ns = "vorq_sess_" + secrets.token_hex(24), now + SESSION_SECS * _NS
    _add(db, _hash(token), _SESSION, owner, expires_at_ns)
    surplus = _NEWEST_SESSIONS.filter_by(address=owner.address).offset(MAX_SESSIONS_PER_WALLET)
    db.execute(delete(credentials).where(credentials.c.secret_hash.in_(surplus)))
    return token, expires_at_ns // _NS


def session_owner(db: Connection, token: str) -> SessionOwner | None:
    row = db.execute(_OWNER, {"hash": _hash(token), "now": time.time_ns()}).first()
    return None if row is None else SessionOwner(row.address, row.is_provider)


def remove_expired(db: Connection) -> None:
    """Delete what has expired, and the oldest sessions of unknown wallets past their limit."""
    db.execute(delete(credentials).where(credentials.c.expires_at_ns <= time.time_ns()))
    paid = exists().where(
        owner_totals.c.owner == credentials.c.address, owner_totals.c.completed > 0
    )
    unknown = _NEWEST_SESSIONS.where(~credentials.c.is_provider, ~paid).correlate(None)
    surplus = unknown.offset(MAX_UNKNOWN_WALLET_SESSIONS)
    db.execute(delete(credentials).where(credentials.c.secret_hash.in_(surplus)))


def _is_spent(db: Connection, nonce: str) -> bool:
    return db.scalar(select(credentials.c.kind).filter_by(secret_hash=_hash(nonce))) is not None


def _add(
    db: Connection, secret_hash: bytes, kind: str, owner: SessionOwner, expires_at_ns: int
) -> None:
    row = {"secret_hash": secret_hash, "kind": kind, "expires_at_ns": expires_at_ns}
    db.execute(insert(credentials), row | vars(owner))


def _tag(key: bytes, text: str) -> str:
    return hmac.digest(key, text.encode(), "sha256")[:16].hex()


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
