"""Which blobs the node holds, until when, who uploaded them, and the small ones' bytes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, bindparam, delete, insert, select, update

from piecework.node.store.bulk import execute_many
from piecework.node.store.schema import blobs, files, outbox, small_blobs

_EXTEND = update(blobs).where(
    blobs.c.cid == bindparam("blob"), blobs.c.keep_until < bindparam("until")
)
_HELD = select(blobs.c.cid).where(blobs.c.cid.in_(bindparam("cids", expanding=True)))
_SMALL = select(small_blobs).where(small_blobs.c.cid.in_(bindparam("cids", expanding=True)))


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


def keep(db: Connection, cids: Collection[str], until: int, small: Mapping[str, bytes]) -> None:
    """`small` has the bytes of those among `cids` that live in the database."""
    wanted = {cid.encode() for cid in cids}
    held = set(db.scalars(_HELD, {"cids": list(wanted)}))
    extend(db, dict.fromkeys(held, until))
    if new := wanted - held:
        db.execute(insert(blobs), [{"cid": cid, "keep_until": until} for cid in new])
    stored = small_contents(db, [cid for cid in small if cid.encode() in held]) if held else {}
    if rows := [{"cid": k.encode(), "content": v} for k, v in small.items() if k not in stored]:
        db.execute(insert(small_blobs), rows)


def small_contents(db: Connection, cids: Collection[str]) -> dict[str, bytes]:
    found = db.execute(_SMALL, {"cids": [cid.encode() for cid in cids]})
    return {cid.decode(): content for cid, content in found}


def extend(db: Connection, keep_until: Mapping[bytes, int]) -> None:
    """Never shortens a blob's life, and ignores blobs that we do not hold."""
    if keep_until:
        rows = [{"blob": cid, "until": until} for cid, until in keep_until.items()]
        execute_many(db, _EXTEND.values(keep_until=bindparam("until")), rows)


def extend_uploads(db: Connection, owner: str, cids: Collection[bytes], until: int) -> None:
    """Only the containers that `owner` uploaded."""
    own = db.scalars(select(files.c.cid).filter_by(owner=owner, purpose="input"))
    extend(db, {cid: until for cid in own if cid in cids})


def release_due(db: Connection, now: int, limit: int) -> list[str]:
    """Drop the records of blobs that nothing needs any more, and name those blobs."""
    queued = {cid.encode() for cid in db.scalars(select(outbox.c.blob)) if cid}
    overdue = select(blobs.c.cid).where(blobs.c.keep_until < now).limit(limit + len(queued))
    due = [cid for cid in db.scalars(overdue) if cid not in queued][:limit]
    db.execute(delete(files).where(files.c.cid.in_(due)))
    db.execute(delete(small_blobs).where(small_blobs.c.cid.in_(due)))
    db.execute(delete(blobs).where(blobs.c.cid.in_(due)))
    return [cid.decode() for cid in due]


def add_upload(db: Connection, upload: Upload) -> None:
    db.execute(insert(files), vars(upload) | {"cid": upload.cid.encode()})


def upload_by_id(db: Connection, owner: str, file_id: str) -> tuple[Upload, int] | None:
    """The upload, and until when it is kept."""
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
