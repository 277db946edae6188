"""A container or a result, sent inline or uploaded before."""

from dataclasses import dataclass

from piecework.node.blobs import blob_queries
from piecework.node.blobs.service import Blobs
from piecework.node.db.database import Database
from piecework.node.errors import ApiError, invalid
from piecework.protocol.ids import cid_of, is_cid

_PURPOSES = {"container": "input", "result": "result"}


@dataclass(frozen=True)
class Payload:
    cid: str
    content: bytes | None = None
    uploaded_c: bytes | None = None


@dataclass(eq=False)
class PayloadResolver:
    _database: Database
    _blobs: Blobs

    async def resolve(
        self, what: str, uploader: str, inline: bytes | None, cid: str | None
    ) -> Payload:
        """Return the payload of the request's field `what`: "container" or "result"."""
        if inline is not None and cid is not None:
            raise invalid(f"Send {what} or {what}_cid, not both.", f"{what}_ambiguous", what)
        if inline is not None:
            return Payload(cid_of(inline), inline)
        if cid is None:
            raise invalid(f"Send {what} or {what}_cid.", f"{what}_required", what)

        upload = None
        if is_cid(cid):
            upload = await self._database.read(
                blob_queries.upload_by_cid, uploader, _PURPOSES[what], cid
            )
        if upload is None or await self._is_lost(what, cid):
            message = f"{uploader} has no upload with purpose {_PURPOSES[what]} at that location."
            raise invalid(message, f"unknown_{what}", f"{what}_cid")
        return Payload(cid, uploaded_c=upload.c)

    async def _is_lost(self, what: str, cid: str) -> bool:
        try:
            return await self._blobs.find(cid) is None
        except ApiError:
            # The upload was durable, and a settle cannot wait for the store to come back.
            if what == "result":
                return False
            raise
