"""The routes that upload files and download blobs."""

import asyncio
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import IO, Annotated

from fastapi import APIRouter, Depends, Request, Response
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException

from piecework.node.auth.callers import Callers
from piecework.node.auth.credentials import SessionOwner
from piecework.node.auth.sessions import Sessions
from piecework.node.blobs import blob_queries
from piecework.node.blobs.api.downloads import BYTES, download
from piecework.node.blobs.api.uploads import FORM_OVERHEAD, FormOnDisk, Uploaders
from piecework.node.blobs.blob_queries import Upload
from piecework.node.blobs.quota.limits import PendingUpload
from piecework.node.blobs.service import Blobs, cid_of_file
from piecework.node.db.database import Database
from piecework.node.errors import api_error, invalid, not_found, too_large
from piecework.node.http.bodies import KIB, MIB
from piecework.node.http.codec import Codec
from piecework.node.http.openapi import takes
from piecework.protocol.container import HEADER_SIZE, BadContainer, commitment_of_parts
from piecework.protocol.wire.discovery import BlobsRequest, File, FileDetails, SmallBlobs
from piecework.runtime.http.server import bounded_stream

# Bytes are counted once, however many upload them. The rows that say who did are not.
MAX_UPLOADERS = 16
_PURPOSES = ("input", "result", "batch")
_LONGEST_FILENAME = 255
_FORM = {
    "type": "object",
    "required": ["purpose", "file"],
    "properties": {"purpose": {"enum": _PURPOSES}, "file": {"type": "string", "format": "binary"}},
}


def routes(
    database: Database,
    blobs: Blobs,
    uploaders: Uploaders,
    count_batch_lines: Callable[[IO[bytes]], int],
    max_file_bytes: int,
    sessions: Sessions,
    callers: Callers,
    codec: Codec,
) -> APIRouter:
    router = APIRouter(tags=["files"])
    logged_in = Depends(sessions.required)

    @router.post(
        "/v1/files",
        response_model=File,
        openapi_extra={
            "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}
        },
    )
    async def upload_file(
        session: Annotated[SessionOwner, logged_in], request: Request
    ) -> Response:
        """Store a container or a result that is too large to send inline, or a batch's file."""
        wallet = session.address
        declared = request.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() else max_file_bytes
        if size > max_file_bytes + FORM_OVERHEAD:
            raise too_large("file", max_file_bytes)
        pending = await uploaders.pending_upload(wallet, size)
        async with blobs.receiving(pending):
            form = await read_form(request)
            try:
                file_id = await store(pending, form)
            finally:
                await form.close()
        return codec.response(await describe(wallet, file_id))

    @router.get("/v1/files/{file_id}", response_model=File)
    async def get_file(session: Annotated[SessionOwner, logged_in], file_id: str) -> Response:
        return codec.response(await describe(session.address, file_id))

    @router.get("/v1/files/{file_id}/content", responses={200: {"content": {BYTES: {}}}})
    async def get_file_content(
        session: Annotated[SessionOwner, logged_in], request: Request, file_id: str
    ) -> Response:
        file = await describe(session.address, file_id)
        return await get_blob(request, file.vorq.cid)

    @router.get("/ipfs/{cid}", responses={200: {"content": {BYTES: {}}}})
    async def get_blob(request: Request, cid: str) -> Response:
        """Return the exact bytes of a container or a sealed result."""
        if small := await blobs.small([cid]):
            return Response(small[cid], media_type=BYTES)
        if (stored := await blobs.find(cid)) is None:
            raise not_found("This node does not hold that blob. It may have passed its retention.")
        return await download(blobs, cid, stored, request.headers)

    @router.post("/v1/blobs", response_model=SmallBlobs, openapi_extra=takes(BlobsRequest))
    async def get_small_blobs(request: Request) -> Response:
        """Return many small containers or sealed results at once."""
        wanted = codec.parse(BlobsRequest, await callers.read_json(request, 16 * KIB))
        return codec.response(SmallBlobs(blobs=await blobs.small(wanted.cids)))

    async def read_form(request: Request) -> FormData:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise invalid(
                "Send multipart/form-data with the field purpose and one part named file."
            )
        stream = bounded_stream(
            request, max_file_bytes + FORM_OVERHEAD, too_large("file", max_file_bytes)
        )
        try:
            return await FormOnDisk(request.headers, stream, blobs.quotas.scratch).parse()
        except (MultiPartException, FormParserError) as error:
            raise invalid(f"The form cannot be read: {error}") from None

    async def store(pending: PendingUpload, form: FormData) -> str:
        purpose, file = form.get("purpose"), form.get("file")
        if purpose not in _PURPOSES:
            raise invalid(f"purpose must be one of {_PURPOSES}.", "invalid_purpose", "purpose")
        if not isinstance(file, UploadFile):
            raise invalid("The form needs one part named file, with a filename.", param="file")
        if not file.size:
            raise invalid("The file is empty.", "empty_file", "file")
        if file.size > max_file_bytes:
            raise too_large("file", max_file_bytes)

        c = await asyncio.to_thread(_commitment_of, file.file) if purpose == "input" else None
        lines = await asyncio.to_thread(count_batch_lines, file.file) if purpose == "batch" else 0
        cid = await asyncio.to_thread(cid_of_file, file.file)
        exempt = pending.exempt and purpose == "result"
        if not pending.funded:
            others = await database.read(blob_queries.uploaders, cid)
            if pending.wallet not in others and len(others) >= MAX_UPLOADERS:
                message = f"{len(others)} wallets have uploaded these bytes. Fund this one first."
                raise api_error(429, "rate_limit_exceeded", message, "too_many_uploaders")
        await blobs.store(pending.blob(cid, file.file, file.size, exempt=exempt))
        upload = Upload(
            id=f"file-{uuid.uuid4().hex}",
            owner=pending.wallet,
            purpose=str(purpose),
            filename=(file.filename or "")[:_LONGEST_FILENAME],
            size=file.size,
            cid=cid,
            c=c,
            lines=lines,
            created_at=int(time.time()),
        )
        return await database.write(blob_queries.note_upload, upload)

    async def describe(owner: str, file_id: str) -> File:
        found = await database.read(blob_queries.upload_by_id, owner, file_id)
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

    return router


def _commitment_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    try:
        return commitment_of_parts(file.read(HEADER_SIZE), iter(partial(file.read, MIB), b""))
    except BadContainer as error:
        raise invalid(str(error), "bad_container", "file") from None
