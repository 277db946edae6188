"""The ring of keys that open orders are sealed to, and its file. Its holder can read them."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from nacl.public import PrivateKey
from pydantic import BaseModel, ConfigDict, Field

from piecework.node.db.database import StoreError
from piecework.protocol.container import SealError, unseal
from piecework.runtime.files import write_atomically
from piecework.runtime.state import Stored, check_deployment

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

    def retired(self, now: int) -> Self:
        return self.model_copy(update={"retired_at": self.retired_at or now})


class Ring(Stored):
    chain_id: int
    job_registry: str
    keys: list[_Key]
    """Newest first."""
    taken_in: list[str] = Field(default_factory=list)
    """The public halves of keys from another ring, so that none returns once it is destroyed."""

    @property
    def public_key(self) -> bytes:
        return bytes(self.keys[0].private.public_key)

    def unwrap(self, seed_wrap: bytes) -> bytes | None:
        """Return the seed, or None if it is sealed to none of the keys."""
        for key in self.keys:
            with suppress(SealError):
                return unseal(key.private, seed_wrap)
        return None

    def renewed(self, now: int, lifetime_secs: int) -> Self:
        """Return the ring with an expired key rotated, and without those that no job can need."""
        keys = [k for k in self.keys if k.retired_at is None or now <= k.retired_at + RETIRED_SECS]
        if not keys or now >= keys[0].made_at + lifetime_secs:
            fresh = _Key(secret=bytes(PrivateKey.generate()).hex(), made_at=now)
            keys = [fresh, *(key.retired(now) for key in keys)]
        return self.model_copy(update={"keys": keys})

    def taking_in(self, other: "Ring", now: int) -> Self:
        """Return the ring with the keys of `other` that it has never held."""
        by_name = {bytes(key.private.public_key).hex(): key for key in other.keys}
        new = {name: key for name, key in by_name.items() if name not in self.taken_in}
        held = {key.secret for key in self.keys}
        added = [
            key.retired(now) if held else key for key in new.values() if key.secret not in held
        ]
        keys = [*self.keys, *added]
        return self.model_copy(update={"keys": keys, "taken_in": [*self.taken_in, *new]})


def read_ring(path: Path, empty: Ring) -> Ring:
    if not path.exists():
        return empty
    with suppress(OSError):
        if ring := Ring.parse(path.read_bytes(), path, StoreError):
            its, ours = (ring.chain_id, ring.job_registry), (empty.chain_id, empty.job_registry)
            check_deployment(path, its, ours, StoreError, "Use another --dir.")
            return ring
    raise StoreError(
        f"{path} cannot be read. Restore it, or remove it and so give up the open orders "
        "that are sealed to its keys."
    )


def write_ring(path: Path, ring: Ring) -> None:
    write_atomically(path, ring.model_dump_json(exclude={"taken_in"}))


def renew_file(path: Path, ring: Ring, now: int, lifetime_secs: int) -> Ring:
    """Return the renewed ring, which is on disk before anybody can seal to it."""
    if (renewed := ring.renewed(now, lifetime_secs)) != ring:
        write_ring(path, renewed)
    return renewed
