"""The records of blobs: which the node holds, for whom, until when, and small ones' bytes.

Anyone can name any location on chain, so only a blob's *holders* can extend its retention: those
who gave the node its bytes, and the first to name an uploaded container. It counts against one of
them, its *owner*.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

from sqlalchemy import (
    BindParameter,
    ColumnElement,
    Connection,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from piecework.node.blobs.tables import blob_holders, blob_trash, blobs, files, small_blobs
from piecework.node.blobs.usage import Charge, Usage, UsageAccounts
from piecework.node.db.bulk import chunks, execute_many
from piecework.node.market.tables import jobs
from piecework.protocol.wire.base import MAX_SMALL_BLOB_BYTES

# Owners that are not wallets: of settled results (see `results_of`), and of blobs that were found
# without a record.
RESULTS, NOBODY = "results", "nobody"
# Starts the names of the owners of results that came inline, until their settles are mined.
UNSETTLED = "unsettled:"
# How long a blob lives until the indexer sees a job that names it.
UNREFERENCED_SECS = 300
# As `used_until`: it was stored before unpaid blobs could be evicted, so it keeps its retention.
PROMISED = 2**62

_CIDS: BindParameter[list[bytes]] = bindparam("cids", expanding=True)
_RECORDS = select(blobs).where(blobs.c.cid.in_(_CIDS))
_HOLDERS = select(blob_holders).where(blob_holders.c.cid.in_(_CIDS))
_CONTAINERS = select(files.c.cid).where(files.c.purpose == "input", files.c.cid.in_(_CIDS))
_SMALL = select(small_blobs).where(small_blobs.c.cid.in_(_CIDS))
_LAST_TRASHED = (
    select(blob_trash.c.cid, func.max(blob_trash.c.generation))
    .where(blob_trash.c.cid.in_(_CIDS))
    .group_by(blob_trash.c.cid)
)
_ADD, _ADD_SMALL, _ADD_HOLDER = insert(blobs), insert(small_blobs), insert(blob_holders)
_CHANGE = update(blobs).where(blobs.c.cid == bindparam("blob"))
_CLIENTS = select(jobs.c.result_cid, jobs.c.owner).where(jobs.c.result_cid.in_(_CIDS))


def results_of(wallet: str) -> str:
    """Return the owner of the results of this wallet's jobs, which are never evicted."""
    return f"{RESULTS}:{wallet}"


@dataclass(frozen=True)
class NewBlob:
    """A blob that a wallet asks the node to keep."""

    cid: str
    content: bytes | IO[bytes] | None = field(repr=False)
    """None for one that the wallet uploaded before."""
    wallet: str
    funded: bool = True
    exempt: bool = False
    """No limit on its wallet or on the totals applies to it."""
    size: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.content, bytes):
            object.__setattr__(self, "size", len(self.content))

    @property
    def is_small(self) -> bool:
        return isinstance(self.content, bytes) and self.size <= MAX_SMALL_BLOB_BYTES


class Naming(NamedTuple):
    """A reference to a blob, by a job, a batch or an automation of `wallet`."""

    cid: bytes
    wallet: str
    until: int


@dataclass(frozen=True)
class BlobRecord:
    keep_until: int
    owner: str
    size: int
    named: bool
    funded: bool
    written: bool
    generation: int
    """Part of its file's name. See `_fresh_generations`."""
    used_until: int = 0
    """When it was last named, or until when it waits to be. No eviction takes it sooner."""

    @property
    def charge(self) -> Charge:
        return Charge(self.owner, self.size, self.named, self.funded)


class BlobGone(LookupError):
    """The blob was collected."""


@dataclass(frozen=True)
class Upload:
    id: str
    owner: str
    purpose: str
    filename: str
    size: int
    cid: str
    c: bytes | None
    """A container's commitment."""
    lines: int
    created_at: int


class _Edit:
    """Changes to some blobs' records, with their holders and the accounts kept in step."""

    def __init__(self, db: Connection, cids: Collection[bytes], wallets: Iterable[str]) -> None:
        self._db = db
        self._before = records(db, cids)
        self.records = dict(self._before)
        self.accounts = UsageAccounts(
            db, {*wallets, *(each.owner for each in self._before.values())}
        )
        self._holders: set[tuple[bytes, str]] = set()

    def put(self, cid: bytes, record: BlobRecord, holder: str | None = None) -> None:
        old = self.records.get(cid)
        self.accounts.move(old.charge if old else None, record.charge)
        self.records[cid] = record
        for other in {holder, old.owner if old else None} - {record.owner}:
            if other is not None and not other.startswith(UNSETTLED):
                self._holders.add((cid, other))

    def save(self) -> None:
        changed = {k: vars(v) for k, v in self.records.items() if v != self._before.get(k)}
        new = [{"cid": cid, **row} for cid, row in changed.items() if cid not in self._before]
        execute_many(self._db, _ADD, new)
        old = [{"blob": cid, **row} for cid, row in changed.items() if cid in self._before]
        execute_many(self._db, _CHANGE, old)
        if self._holders:
            add_holders(self._db, self._holders)
        self.accounts.save()


def admit(
    db: Connection,
    new_blobs: Sequence[NewBlob],
    until: int,
    check: Callable[[NewBlob, Mapping[str, Usage]], Exception | None],
) -> list[BlobRecord | Exception]:
    """Record each blob for which `check` returns no error. Its file is to be written next."""
    edit = _Edit(db, {blob.cid.encode() for blob in new_blobs}, (o.wallet for o in new_blobs))
    again = [blob.cid for blob in new_blobs if blob.is_small and blob.cid.encode() in edit.records]
    fresh = _fresh_generations(db, {blob.cid.encode() for blob in new_blobs})
    small: dict[str, Any] = {}
    outcomes: list[BlobRecord | Exception] = []
    for blob in new_blobs:
        cid = blob.cid.encode()
        old = edit.records.get(cid)
        if blob.content is None and not (old and old.written):
            outcomes.append(BlobGone(blob.cid))
            continue
        record = _after(blob, old, until)
        record = replace(record, used_until=max(record.used_until, until))
        adds = blob.content is not None and (old is None or old.owner != record.owner)
        if adds and (error := check(blob, edit.accounts.usage)):
            outcomes.append(error)
            continue
        if old is None and cid in fresh:
            record = replace(record, generation=fresh[cid])
        edit.put(cid, record, blob.wallet)
        outcomes.append(record)
        if blob.is_small:
            small[blob.cid] = blob.content

    edit.save()
    held = small_contents(db, again) if again else {}
    rows = [{"cid": k.encode(), "content": v} for k, v in small.items() if k not in held]
    execute_many(db, _ADD_SMALL, rows)
    return outcomes


def _after(blob: NewBlob, old: BlobRecord | None, until: int) -> BlobRecord:
    if old is None:
        return BlobRecord(until, blob.wallet, blob.size, False, blob.funded, blob.is_small, 0)
    old = replace(old, written=old.written or blob.is_small, size=blob.size or old.size)
    if blob.wallet == old.owner:
        old = replace(old, funded=old.funded or blob.funded)
    elif until > old.keep_until:
        old = replace(old, owner=blob.wallet, funded=blob.funded)
    if until <= old.keep_until:
        return old
    # A guarantee that has run out must not return with the new retention.
    return replace(old, keep_until=until, named=False, used_until=until)


def _fresh_generations(db: Connection, cids: Collection[bytes]) -> dict[bytes, int]:
    """Return generations that are not in the trash, so that a write never waits for a delete."""
    rows = (row for some in chunks(cids) for row in db.execute(_LAST_TRASHED, {"cids": some}))
    return {cid: generation + 1 for cid, generation in rows}


def renew(db: Connection, cid: str, generation: int, until: int, *, written: bool) -> bool:
    """Extend a blob whose file is being written. Return False if it was collected meanwhile."""
    record = records(db, [cid.encode()]).get(cid.encode())
    if record is None or record.generation != generation:
        return False
    change = {
        "keep_until": max(until, record.keep_until),
        "used_until": max(until, record.used_until),
        "written": written or record.written,
    }
    db.execute(_CHANGE, {"blob": cid.encode(), **change})
    return True


def name(db: Connection, namings: Collection[Naming]) -> None:
    """Extend the retention of referenced blobs, if the node holds them for that wallet."""
    if not namings:
        return
    namings, now = _with_clients(db, namings), int(time.time())
    edit = _Edit(db, {each.cid for each in namings}, (each.wallet for each in namings))
    held = [(each, edit.records[each.cid]) for each in namings if each.cid in edit.records]
    foreign = {
        each.cid
        for each, record in held
        if each.wallet != record.owner and not each.wallet.startswith(RESULTS)
    }
    others, uploads = holders(db, foreign), _uploaded_containers(db, foreign)
    for (cid, wallet, until), before in held:
        old = edit.records[cid]
        named = _named(old, until, now)
        # Only a provider that has just been paid for a job can name a result.
        is_result = wallet.startswith(RESULTS)
        if is_result or wallet == before.owner or (cid, wallet) in others:
            if until > old.keep_until:
                named = replace(named, named=True, owner=wallet, funded=old.funded or is_result)
            edit.put(cid, named)
        # A contract cannot upload. Until it is first named, only its uploader knows the location.
        elif cid in uploads and not before.named:
            edit.put(cid, replace(named, named=True), holder=wallet)
    edit.save()


def _named(old: BlobRecord, until: int, now: int) -> BlobRecord:
    """Return the record with the times that a naming gives it."""
    if old.used_until <= now + UNREFERENCED_SECS:
        used_until = now
    elif until > old.keep_until:  # The guarantee was for its old retention.
        used_until = min(old.used_until, old.keep_until)
    else:
        used_until = old.used_until
    return replace(old, keep_until=max(until, old.keep_until), used_until=used_until)


def _with_clients(db: Connection, namings: Collection[Naming]) -> list[Naming]:
    """Return the namings with each result charged to the wallet that ordered it."""
    results = chunks({each.cid for each in namings if each.wallet == RESULTS})
    owners = {c: results_of(w) for some in results for c, w in db.execute(_CLIENTS, {"cids": some})}
    return [
        each._replace(wallet=owners.get(each.cid, RESULTS)) if each.wallet == RESULTS else each
        for each in namings
    ]


def share(db: Connection, grants: Collection[tuple[bytes, str, str]]) -> None:
    """Make another wallet a holder of a blob, for each (blob, wallet, another) if the first is."""
    cids = {cid for cid, _, _ in grants}
    held = holders(db, cids) | {(cid, each.owner) for cid, each in records(db, cids).items()}
    add_holders(db, {(cid, another) for cid, wallet, another in grants if (cid, wallet) in held})


def name_uploads(
    db: Connection, owner: str, batch_id: str, cids: Collection[bytes], until: int
) -> None:
    """Retain those containers that `owner` uploaded, with the batch as one of their holders."""
    own = set(db.scalars(select(files.c.cid).filter_by(owner=owner, purpose="input")))
    named = own.intersection(cids)
    name(db, [Naming(cid, owner, until) for cid in named])
    add_holders(db, {(cid, batch_id) for cid in named})


def release(db: Connection, holder: str) -> None:
    db.execute(delete(blob_holders).filter_by(holder=holder))


def postpone(db: Connection, keep_until: Mapping[bytes, int]) -> None:
    rows = [{"blob": cid, "keep_until": until} for cid, until in keep_until.items()]
    execute_many(db, _CHANGE, rows)


def drop(db: Connection, due: Mapping[bytes, BlobRecord], now: int) -> None:
    """Delete the records, and put their files in the trash, which survives a crash."""
    cids = list(due)
    small = set(db.scalars(select(small_blobs.c.cid).where(small_blobs.c.cid.in_(cids))))
    uploaded = set(db.scalars(select(files.c.cid).where(files.c.cid.in_(cids))))
    accounts = UsageAccounts(db, {record.owner for record in due.values()})
    for record in due.values():
        accounts.move(record.charge, None)
    accounts.save()
    for table in (files, small_blobs, blob_holders, blobs):
        db.execute(delete(table).where(table.c.cid.in_(cids)))
    trash = [
        {"cid": cid, "generation": record.generation, "due_at": now, "deleted": False}
        for cid, record in due.items()
        if cid in uploaded or cid not in small
    ]
    execute_many(db, insert(blob_trash), trash)


def reconcile(db: Connection, found: Mapping[tuple[bytes, int], int], until: int) -> None:
    """Record the files `found` in the store, whose sizes are given by CID and generation."""
    cids = {cid for cid, _ in found}
    edit = _Edit(db, cids, [NOBODY])
    listed = select(blob_trash.c.cid, blob_trash.c.generation).where(blob_trash.c.cid.in_(cids))
    trashed = {(cid, generation) for cid, generation in db.execute(listed)}
    for (cid, generation), size in found.items():
        old = edit.records.get(cid)
        if old is not None and old.generation == generation:
            edit.put(cid, replace(old, size=size))
        elif (cid, generation) in trashed:
            continue
        elif old is None:
            edit.put(cid, BlobRecord(until, NOBODY, size, True, True, True, generation))
        else:
            spare = {"cid": cid, "generation": generation, "due_at": until, "deleted": False}
            db.execute(insert(blob_trash), spare)
    edit.save()


def records(db: Connection, cids: Collection[bytes]) -> dict[bytes, BlobRecord]:
    rows = (row for some in chunks(cids) for row in db.execute(_RECORDS, {"cids": some}))
    return {row[0]: BlobRecord(*row[1:]) for row in rows}


def holders(db: Connection, cids: Collection[bytes]) -> set[tuple[bytes, str]]:
    """Return each blob's holders beside its owner. Few blobs have any."""
    rows = (row for some in chunks(cids) for row in db.execute(_HOLDERS, {"cids": some}))
    return {(row.cid, row.holder) for row in rows}


def add_holders(db: Connection, pairs: set[tuple[bytes, str]]) -> None:
    new = pairs - holders(db, {cid for cid, _ in pairs})
    execute_many(db, _ADD_HOLDER, [{"cid": cid, "holder": who} for cid, who in new])


def small_contents(db: Connection, cids: Collection[str]) -> dict[str, bytes]:
    found = db.execute(_SMALL, {"cids": [cid.encode() for cid in cids]})
    return {cid.decode(): content for cid, content in found}


def add_upload(db: Connection, upload: Upload) -> None:
    db.execute(insert(files), vars(upload) | {"cid": upload.cid.encode()})


def note_upload(db: Connection, upload: Upload) -> str:
    """Record an upload and return its id, the earlier one's if the wallet repeats itself."""
    if (earlier := upload_by_cid(db, upload.owner, upload.purpose, upload.cid)) is None:
        add_upload(db, upload)
        return upload.id
    db.execute(update(files).filter_by(id=earlier.id).values(filename=upload.filename))
    return earlier.id


def uploaders(db: Connection, cid: str) -> set[str]:
    return set(db.scalars(select(files.c.owner).filter_by(cid=cid.encode())))


def upload_by_id(db: Connection, owner: str, file_id: str) -> tuple[Upload, int] | None:
    """Return the upload, and until when it is kept."""
    return _upload(db, files.c.owner == owner, files.c.id == file_id)


def upload_by_cid(db: Connection, owner: str, purpose: str, cid: str) -> Upload | None:
    found = _upload(
        db, files.c.owner == owner, files.c.purpose == purpose, files.c.cid == cid.encode()
    )
    return None if found is None else found[0]


def _upload(db: Connection, *conditions: ColumnElement[bool]) -> tuple[Upload, int] | None:
    query = select(files, blobs.c.keep_until).join(blobs, blobs.c.cid == files.c.cid)
    row = db.execute(query.where(*conditions)).mappings().first()
    if row is None:
        return None
    values = dict(row) | {"cid": row["cid"].decode()}
    keep_until = values.pop("keep_until")
    return Upload(**values), keep_until


def _uploaded_containers(db: Connection, cids: Collection[bytes]) -> set[bytes]:
    return {cid for some in chunks(cids) for cid in db.scalars(_CONTAINERS, {"cids": some})}
