"""Stores and rotates the node's escrow keys.

On SQLite they are a file in the node's folder. On PostgreSQL they are in the database, sealed once
to each relayer key, so that a dump alone opens no task. They follow a database that is moved.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from nacl.public import PrivateKey
from sqlalchemy import Connection

from piecework.chain.deployment import Deployment
from piecework.keys.wallet import Wallet
from piecework.node.cluster.bus import EventBus
from piecework.node.db.database import Database, StoreError
from piecework.node.key_escrow import key_queries
from piecework.node.key_escrow.key_queries import SealedRing
from piecework.node.key_escrow.keys import RETIRED_SECS, Ring, read_ring, renew_file, write_ring
from piecework.protocol.container import SealError, box_key_of, seal, unseal

_MARK_SEEN_SECS = 3_600


@dataclass(frozen=True)
class KeysChanged:
    TOPIC: ClassVar[str] = "KeysChanged"


class EscrowKeys:
    """Keeps `ring` current. Call `renew` once the bus is loaded, and from time to time."""

    def __init__(
        self,
        database: Database,
        bus: EventBus,
        wallets: Sequence[Wallet],
        path: Path,
        deployment: Deployment,
        lifetime_days: int,
    ) -> None:
        self._database = database
        self._bus = bus
        self._box_keys = {wallet.address: box_key_of(wallet) for wallet in wallets}
        self._path = path
        self._lifetime_secs = lifetime_days * 86_400
        registry = deployment.contracts.job_registry
        empty = Ring(chain_id=deployment.chain_id, job_registry=registry, keys=[])
        self._in_file = read_ring(path, empty)
        self.ring = empty if database.shared else self._in_file
        if database.shared:
            bus.snapshot(key_queries.copies, self._adopt)
            bus.subscribe(KeysChanged, self._reload)

    async def renew(self, now: int) -> None:
        if self._database.shared:
            await self._bus.write(lambda db: self._renew_table(db, now))
            return
        if copies := await self._database.read(key_queries.copies):  # moved from PostgreSQL
            merged = self.ring.taking_in(_open(copies, self._box_keys), now)
            write_ring(self._path, merged)
            self.ring = merged
            await self._database.write(key_queries.replace, [])
        self.ring = renew_file(self._path, self.ring, now, self._lifetime_secs)

    def _renew_table(self, db: Connection, now: int) -> KeysChanged | None:
        copies = key_queries.copies(db)
        before = _open(copies, self._box_keys) if copies else self.ring
        ring = before.taking_in(self._in_file, now).renewed(now, self._lifetime_secs)

        # A relayer key that no process has had for so long is gone, and gets no more copies.
        holders = {c.holder: c for c in copies if now <= c.seen_at + RETIRED_SECS}
        for address, key in self._box_keys.items():
            if address not in holders or now > holders[address].seen_at + _MARK_SEEN_SECS:
                holders[address] = SealedRing(address, bytes(key.public_key), now, b"")
        if ring == before and list(holders.values()) == copies:
            return None
        text = ring.model_dump_json().encode()
        key_queries.replace(
            db, [c._replace(sealed=seal(c.box_key, text)) for c in holders.values()]
        )
        return KeysChanged()

    async def _reload(self, *_: object) -> None:
        self._adopt(await self._database.read(key_queries.copies))

    def _adopt(self, copies: Sequence[SealedRing]) -> None:
        if copies:
            self.ring = _open(copies, self._box_keys)


def _open(copies: Sequence[SealedRing], box_keys: Mapping[str, PrivateKey]) -> Ring:
    copy = next((copy for copy in copies if copy.holder in box_keys), None)
    if copy is None:
        raise StoreError(
            "The escrow keys in the database are sealed to other relayer keys. Give this "
            f"process one of them too: {', '.join(copy.holder for copy in copies)}."
        )
    with suppress(SealError):
        text = unseal(box_keys[copy.holder], copy.sealed)
        if ring := Ring.parse(text, Path("The table escrow_keys"), StoreError):
            return ring
    raise StoreError("The escrow keys in the database are damaged. Restore it from a backup.")
