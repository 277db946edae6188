"""A container or a result, sent inline or uploaded before."""

from dataclasses import dataclass

from piecework.node.app import Node
from piecework.node.blobs import blob_queries
from piecework.node.errors import ApiError, invalid
from piecework.protocol.ids import cid_of, is_cid

_PURPOSES = {"container": "input", "result": "result"}


@dataclass(frozen=True)
class Payload:
    cid: str
    content: bytes | None = None
    uploaded_c: bytes | None = None


async def payload_of(
    node: Node, what: str, uploader: str, inline: bytes | None, cid: str | None
) -> Payload:
    """`what` is "container" or "result": the request's field, and the stem of each code."""
    if inline is not None and cid is not None:
        raise invalid(f"Send {what} or {what}_cid, not both.", f"{what}_ambiguous", what)
    if inline is not None:
        return Payload(cid_of(inline), inline)
    if cid is None:
        raise invalid(f"Send {what} or {what}_cid.", f"{what}_required", what)

    upload = None
    if is_cid(cid):
        upload = await node.database.read(
            blob_queries.upload_by_cid, uploader, _PURPOSES[what], cid
        )
    if upload is None or await _is_lost(node, what, cid):
        message = f"{uploader} has no upload with purpose {_PURPOSES[what]} at that location."
        raise invalid(message, f"unknown_{what}", f"{what}_cid")
    return Payload(cid, uploaded_c=upload.c)


async def _is_lost(node: Node, what: str, cid: str) -> bool:
    try:
        return await node.blobs.find(cid) is None
    except ApiError:
        # The upload was durable, and a settle cannot wait for the store to come back.
        if what == "result":
            return False
        raise
