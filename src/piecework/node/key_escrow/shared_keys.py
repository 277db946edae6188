"""The escrow keys of a node of several processes.

They are in the database, sealed once to each relayer key, so a dump alone opens no task. Every
process has such a key already, and any one of them will do.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nacl.public import PrivateKey
from sqlalchemy import Connection

from piecework.node.cluster.bus import EventBus
from piecework.node.db.database import Database, StoreError
from piecework.node.key_escrow import key_queries
from piecework.node.key_escrow.key_queries import Copy
from piecework.node.key_escrow.keys import RETIRED_SECS, EscrowKeys, Keys, Ring, read_ring
from piecework.protocol.container import SealError, box_key_of, seal, unseal
from piecework.protocol.keys import Wallet
from piecework.runtime.files import write_atomically

if TYPE_CHECKING:
    from piecework.node.app import Node

_MARK_SEEN_SECS = 3_600


@dataclass(frozen=True)
class KeysChanged:
    pass


class SharedEscrowKeys(Keys):
    def __init__(
        self,
        database: Database,
        news: EventBus,
        wallets: Sequence[Wallet],
        path: Path,
        empty: Ring,
        lifetime_secs: int,
    ) -> None:
        """The keys in the file at `path`, from a time on SQLite, are taken in."""
        self._database = database
        self._news = news
        self._box_keys = _box_keys_of(wallets)
        self._lifetime_secs = lifetime_secs
        self._ring = empty
        self._in_file = read_ring(path, empty)
        news.mirror(key_queries.copies, self._adopt)
        news.on(KeysChanged, self._reload)

    async def keep_up(self, now: int) -> None:
        await self._news.write(lambda db: self._renew(db, now))

    def _renew(self, db: Connection, now: int) -> KeysChanged | None:
        copies = key_queries.copies(db)
        before = _open(copies, self._box_keys) if copies else self._ring
        ring = before.taking_in(self._in_file, now).renewed(now, self._lifetime_secs)

        # A relayer key that no process has had for so long is gone, and gets no more copies.
        holders = {c.holder: c for c in copies if now <= c.seen_at + RETIRED_SECS}
        for address, key in self._box_keys.items():
            if address not in holders or now > holders[address].seen_at + _MARK_SEEN_SECS:
                holders[address] = Copy(address, bytes(key.public_key), now, b"")
        if ring == before and list(holders.values()) == copies:
            return None
        text = ring.model_dump_json().encode()
        key_queries.replace(
            db, [c._replace(sealed=seal(c.box_key, text)) for c in holders.values()]
        )
        return KeysChanged()

    async def _reload(self, *_: object) -> None:
        self._adopt(await self._database.read(key_queries.copies))

    def _adopt(self, copies: Sequence[Copy]) -> None:
        if copies:
            self._ring = _open(copies, self._box_keys)


async def open_escrow_keys(node: "Node", path: Path) -> Keys:
    """Keys follow their database when it is moved from SQLite to PostgreSQL, or back."""
    chain_id, registry = node.deployment.chain_id, node.deployment.contracts.job_registry
    lifetime = node.settings.escrow_key_days * 86_400
    if node.database.shared:
        empty = Ring(chain_id=chain_id, job_registry=registry, keys=[])
        return SharedEscrowKeys(node.database, node.news, node.wallets, path, empty, lifetime)

    if copies := await node.database.read(key_queries.copies):
        moved = _open(copies, _box_keys_of(node.wallets))
        own = read_ring(path, moved.model_copy(update={"keys": []}))
        ring = own.taking_in(moved, int(time.time()))
        write_atomically(path, ring.model_dump_json(exclude={"taken_in"}))
        await node.database.write(key_queries.replace, [])
    return EscrowKeys(path, chain_id, registry, lifetime)


def _box_keys_of(wallets: Sequence[Wallet]) -> dict[str, PrivateKey]:
    return {wallet.address: box_key_of(wallet) for wallet in wallets}


def _open(copies: Sequence[Copy], box_keys: Mapping[str, PrivateKey]) -> Ring:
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
