"""Uploads, and the blobs that anyone may fetch."""

import asyncio
import time
import uuid
from functools import partial
from typing import IO

from fastapi import APIRouter, Request, Response
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException

from piecework.node.app import Node
from piecework.node.batches.lines import count_lines
from piecework.node.blobs import blob_queries
from piecework.node.blobs.api.downloads import BYTES, download
from piecework.node.blobs.api.uploads import FORM_OVERHEAD, FormOnDisk, arrival_of
from piecework.node.blobs.blob_queries import Upload
from piecework.node.blobs.quota.limits import PendingUpload
from piecework.node.blobs.service import cid_of_file
from piecework.node.errors import api_error, invalid, not_found, too_large
from piecework.node.http.openapi import takes
from piecework.node.http.requests import KIB, MIB, AnyNode, Session, json_object, parse
from piecework.node.http.responses import answer
from piecework.protocol.container import HEADER_SIZE, BadContainer, commitment_of_parts
from piecework.protocol.wire.batches import MAX_FILE_LINES
from piecework.protocol.wire.discovery import BlobsRequest, File, FileDetails, SmallBlobs
from piecework.runtime.http.server import bounded_stream

router = APIRouter(tags=["files"])

# Bytes are counted once, however many upload them. The rows that say who did are not.
MOST_UPLOADERS = 16
_PURPOSES = ("input", "result", "batch")
_LONGEST_FILENAME = 255
_FORM = {
    "type": "object",
    "required": ["purpose", "file"],
    "properties": {"purpose": {"enum": _PURPOSES}, "file": {"type": "string", "format": "binary"}},
}


@router.post(
    "/v1/files",
    response_model=File,
    openapi_extra={
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}
    },
)
async def upload_file(node: AnyNode, session: Session, request: Request) -> Response:
    """Store a container or a result that is too large to send inline, or a batch's file."""
    limit, wallet = node.settings.max_file_bytes, session.address
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else limit
    if size > limit + FORM_OVERHEAD:
        raise too_large("file", limit)
    arrival = await arrival_of(node, wallet, size)
    async with node.blobs.receiving(arrival):
        form = await _read_form(node, request)
        try:
            file_id = await _store(node, arrival, form)
        finally:
            await form.close()
    return answer(node, await _describe(node, wallet, file_id))


@router.get("/v1/files/{file_id}", response_model=File)
async def get_file(node: AnyNode, session: Session, file_id: str) -> Response:
    return answer(node, await _describe(node, session.address, file_id))


@router.get("/v1/files/{file_id}/content", responses={200: {"content": {BYTES: {}}}})
async def get_file_content(
    node: AnyNode, session: Session, request: Request, file_id: str
) -> Response:
    file = await _describe(node, session.address, file_id)
    return await get_blob(node, request, file.vorq.cid)


@router.get("/ipfs/{cid}", responses={200: {"content": {BYTES: {}}}})
async def get_blob(node: AnyNode, request: Request, cid: str) -> Response:
    """The exact bytes of a container or a sealed result."""
    if small := await node.blobs.small([cid]):
        return Response(small[cid], media_type=BYTES)
    if (stored := await node.blobs.find(cid)) is None:
        raise not_found("This node does not hold that blob. It may have passed its retention.")
    return await download(node.blobs, cid, stored, request.headers)


@router.post("/v1/blobs", response_model=SmallBlobs, openapi_extra=takes(BlobsRequest))
async def get_small_blobs(node: AnyNode, request: Request) -> Response:
    """Many small containers or sealed results at once."""
    wanted = parse(BlobsRequest, await json_object(request, 16 * KIB), node)
    return answer(node, SmallBlobs(blobs=await node.blobs.small(wanted.cids)))


async def _read_form(node: Node, request: Request) -> FormData:
    limit = node.settings.max_file_bytes
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("Send multipart/form-data with the field purpose and one part named file.")
    stream = bounded_stream(request, limit + FORM_OVERHEAD, too_large("file", limit))
    try:
        return await FormOnDisk(request.headers, stream, node.blobs.room.scratch).parse()
    except (MultiPartException, FormParserError) as error:
        raise invalid(f"The form cannot be read: {error}") from None


async def _store(node: Node, arrival: PendingUpload, form: FormData) -> str:
    purpose, file = form.get("purpose"), form.get("file")
    if purpose not in _PURPOSES:
        raise invalid(f"purpose must be one of {_PURPOSES}.", "invalid_purpose", "purpose")
    if not isinstance(file, UploadFile):
        raise invalid("The form needs one part named file, with a filename.", param="file")
    if not file.size:
        raise invalid("The file is empty.", "empty_file", "file")
    if file.size > node.settings.max_file_bytes:
        raise too_large("file", node.settings.max_file_bytes)

    c = await asyncio.to_thread(_commitment_of, file.file) if purpose == "input" else None
    lines = await asyncio.to_thread(_lines_in, file.file) if purpose == "batch" else 0
    cid = await asyncio.to_thread(cid_of_file, file.file)
    exempt = arrival.exempt and purpose == "result"
    if not arrival.funded:
        others = await node.database.read(blob_queries.uploaders, cid)
        if arrival.wallet not in others and len(others) >= MOST_UPLOADERS:
            message = (
                f"{len(others)} wallets have uploaded these bytes. Fund this one to join them."
            )
            raise api_error(429, "rate_limit_exceeded", message, "too_many_uploaders")
    await node.blobs.store(arrival.offer(cid, file.file, file.size, exempt=exempt))
    upload = Upload(
        id=f"file-{uuid.uuid4().hex}",
        owner=arrival.wallet,
        purpose=str(purpose),
        filename=(file.filename or "")[:_LONGEST_FILENAME],
        size=file.size,
        cid=cid,
        c=c,
        lines=lines,
        created_at=int(time.time()),
    )
    return await node.database.write(blob_queries.note_upload, upload)


def _lines_in(file: IO[bytes]) -> int:
    lines = count_lines(file)
    if lines == 0:
        raise invalid("The file has only blank lines.", "empty_file", "file")
    if lines > MAX_FILE_LINES:
        message = f"A batch has at most {MAX_FILE_LINES:,} lines. Split the file."
        raise invalid(message, "too_many_lines", "file")
    return lines


def _commitment_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    try:
        return commitment_of_parts(file.read(HEADER_SIZE), iter(partial(file.read, MIB), b""))
    except BadContainer as fault:
        raise invalid(str(fault), "bad_container", "file") from None


async def _describe(node: Node, owner: str, file_id: str) -> File:
    found = await node.database.read(blob_queries.upload_by_id, owner, file_id)
    if found is None:
        raise not_found("This wallet has no file with that id.")
    upload, keep_until = found
    return File(
        id=upload.id,
        bytes=upload.size,
        created_at=upload.created_at,
        expires_at=keep_until,
        filename=upload.filename,
        purpose=upload.purpose,
        status="processed" if upload.purpose == "batch_output" else "uploaded",
        vorq=FileDetails(cid=upload.cid, lines=upload.lines),
    )
