"""Uploads, and the blobs that anyone may fetch."""

import asyncio
import time
import uuid
from functools import partial
from typing import IO

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from piecework.link.serving import bounded_stream
from piecework.node.api.answers import answer
from piecework.node.api.openapi import takes
from piecework.node.api.requests import KIB, MIB, AnyNode, Session, json_object, parse
from piecework.node.batches.lines import count_lines
from piecework.node.blobs import cid_of_file
from piecework.node.errors import invalid, not_found, storage_unavailable, too_large
from piecework.node.node import Node
from piecework.node.store import blobs
from piecework.node.store.blobs import Upload
from piecework.protocol.container import HEADER_SIZE, BadContainer, commitment_of_parts
from piecework.protocol.wire.batches import MAX_FILE_LINES
from piecework.protocol.wire.discovery import BlobsRequest, File, FileDetails, SmallBlobs

router = APIRouter(tags=["files"])

_PURPOSES = ("input", "result", "batch")
_FORM_OVERHEAD = 64 * KIB
_LONGEST_FILENAME = 255
_BYTES = "application/octet-stream"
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
    try:
        form = await _read_form(request, node.settings.max_file_bytes)
        try:
            upload = await _store(node, session.address, form)
        finally:
            await form.close()
    except OSError:
        raise storage_unavailable() from None
    return answer(node, await _describe(node, session.address, upload.id))


@router.get("/v1/files/{file_id}", response_model=File)
async def get_file(node: AnyNode, session: Session, file_id: str) -> Response:
    return answer(node, await _describe(node, session.address, file_id))


@router.get("/v1/files/{file_id}/content", responses={200: {"content": {_BYTES: {}}}})
async def get_file_content(node: AnyNode, session: Session, file_id: str) -> Response:
    return await get_blob(node, (await _describe(node, session.address, file_id)).vorq.cid)


@router.get("/ipfs/{cid}", responses={200: {"content": {_BYTES: {}}}})
async def get_blob(node: AnyNode, cid: str) -> Response:
    """The exact bytes of a container or a sealed result."""
    if small := await node.blobs.small([cid]):
        return Response(small[cid], media_type=_BYTES)
    path = node.blobs.path_of(cid)
    if path is None:
        raise not_found("This node does not hold that blob. It may have passed its retention.")
    return FileResponse(path, media_type=_BYTES)


@router.post("/v1/blobs", response_model=SmallBlobs, openapi_extra=takes(BlobsRequest))
async def get_small_blobs(node: AnyNode, request: Request) -> Response:
    """Many small containers or sealed results at once."""
    wanted = parse(BlobsRequest, await json_object(request, 16 * KIB), node)
    return answer(node, SmallBlobs(blobs=await node.blobs.small(wanted.cids)))


async def _read_form(request: Request, limit: int) -> FormData:
    """The parser spools the file to disk, so memory does not grow with it."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("Send multipart/form-data with the field purpose and one part named file.")
    stream = bounded_stream(request, limit + _FORM_OVERHEAD, too_large("file", limit))
    try:
        return await MultiPartParser(request.headers, stream, max_files=1, max_fields=16).parse()
    except (MultiPartException, FormParserError) as error:
        raise invalid(f"The form cannot be read: {error}") from None


async def _store(node: Node, owner: str, form: FormData) -> Upload:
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
    await node.blobs.store({cid: file.file})
    upload = Upload(
        id=f"file-{uuid.uuid4().hex}",
        owner=owner,
        purpose=str(purpose),
        filename=(file.filename or "")[:_LONGEST_FILENAME],
        size=file.size,
        cid=cid,
        c=c,
        lines=lines,
        created_at=int(time.time()),
    )
    await node.database.write(blobs.add_upload, upload)
    return upload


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
    found = await node.database.read(blobs.upload_by_id, owner, file_id)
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
