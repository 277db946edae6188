"""The keys that open orders are sealed to. Whoever holds this file can read those tasks."""

from contextlib import suppress
from pathlib import Path

from nacl.public import PrivateKey
from pydantic import BaseModel, ConfigDict, Field

from piecework.chain.files import write_atomically
from piecework.chain.stored import Stored, refuse_foreign
from piecework.node.store.database import StoreError
from piecework.protocol.container import SealError, unseal

# A client may cache a key for 3 hours. Its order then waits up to a day, and runs up to another.
RETIRED_SECS = 51 * 3_600


class _Key(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    secret: str = Field(pattern="^[0-9a-f]{64}$", repr=False)
    made_at: int
    retired_at: int | None = None

    @property
    def private(self) -> PrivateKey:
        return PrivateKey(bytes.fromhex(self.secret))


class _Saved(Stored):
    chain_id: int
    job_registry: str
    keys: list[_Key]
    """Newest first."""


class EscrowKeys:
    """Call `renew` before anything else, and from time to time."""

    def __init__(self, path: Path, chain_id: int, job_registry: str, lifetime_secs: int) -> None:
        self._path = path
        self._lifetime_secs = lifetime_secs
        self._saved = _Saved(chain_id=chain_id, job_registry=job_registry, keys=[])
        if path.exists():
            self._saved = saved = _read(path)
            its, ours = (saved.chain_id, saved.job_registry), (chain_id, job_registry)
            refuse_foreign(path, its, ours, StoreError, "Use another --dir.")

    @property
    def public_key(self) -> bytes:
        return bytes(self._saved.keys[0].private.public_key)

    def unwrap(self, seed_wrap: bytes) -> bytes | None:
        for key in self._saved.keys:
            with suppress(SealError):
                return unseal(key.private, seed_wrap)
        return None

    def renew(self, now: int) -> None:
        """Replace a key that has served its time, and destroy those that no job can need."""
        keys = [
            key
            for key in self._saved.keys
            if key.retired_at is None or now <= key.retired_at + RETIRED_SECS
        ]
        if not keys or now >= keys[0].made_at + self._lifetime_secs:
            fresh = _Key(secret=bytes(PrivateKey.generate()).hex(), made_at=now)
            retired = [key.model_copy(update={"retired_at": key.retired_at or now}) for key in keys]
            keys = [fresh, *retired]
        if keys != self._saved.keys:
            saved = self._saved.model_copy(update={"keys": keys})
            # On disk before anybody can seal to it.
            write_atomically(self._path, saved.model_dump_json())
            self._saved = saved


def _read(path: Path) -> _Saved:
    with suppress(OSError):
        if saved := _Saved.parse(path.read_bytes(), path, StoreError):
            return saved
    raise StoreError(
        f"{path} cannot be read. Restore it, or remove it and so give up the open orders "
        "that are sealed to its keys."
    )
