"""The routes of OpenAI's Files and Batch APIs."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import StreamingResponse

from piecework.gateway.batches.encryption import chunks_of
from piecework.gateway.batches.runner import GatewayBatchRunner
from piecework.gateway.batches.store import (
    RETENTION_SECS,
    WINDOW_SECS,
    BatchFile,
    BatchStore,
    StoredBatch,
    now,
)
from piecework.gateway.batches.uploads import UploadForm
from piecework.gateway.errors import GatewayError
from piecework.gateway.records import RETRY_WINDOW_SECS
from piecework.gateway.retries import Attempt
from piecework.protocol.openai import ENDPOINTS, BadRequest, endpoint_of
from piecework.protocol.payloads import JsonObject
from piecework.runtime.files import sync
from piecework.runtime.http.server import bounded_stream

MAX_FILE_BYTES = 200 * 2**20
MAX_STORED_BYTES = 20 * 2**30
MAX_RUNNING = 100
MAX_PAGE = 10_000
MIN_LIFETIME_SECS = 3_600


class BatchRoutes:
    def __init__(self, store: BatchStore, runner: GatewayBatchRunner) -> None:
        self._store = store
        self._runner = runner

    async def upload(self, request: Request) -> JsonObject:
        too_large = GatewayError(
            413, "request_too_large", f"The limit is {MAX_FILE_BYTES:,} bytes."
        )
        content = bounded_stream(request, MAX_FILE_BYTES, too_large)
        file = BatchFile(filename="", purpose="batch")
        path = self._store.path_of(file.id)
        try:
            with self._store.cipher.open(path, "wb") as target:
                form = UploadForm(target)
                await form.read(request.headers.get("content-type", ""), content)
            if form.field("purpose") != "batch":
                raise BadRequest("purpose", "must be batch.", "unsupported_value")
            lifetime = _lifetime(form.field("expires_after[seconds]"), "expires_after")
            file.filename, file.bytes = (form.filename or "")[:256], form.size
            file.expires_at = file.created_at + lifetime
            if sum(each.bytes for each in (file, *self._store.files.values())) > MAX_STORED_BYTES:
                message = f"The gateway keeps {MAX_STORED_BYTES:,} bytes of files. Delete some."
                raise GatewayError(413, "storage_full", message)
            for written in (path, path.parent):
                await asyncio.to_thread(sync, written)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self._store.save(file)
        return file.public()

    def files(self, query: QueryParams) -> JsonObject:
        purpose = query.get("purpose")
        files = [each for each in self._store.files.values() if purpose in (None, each.purpose)]
        return _page(files, query, MAX_PAGE)

    def file(self, file_id: str) -> JsonObject:
        return self._store.file(file_id).public()

    def content(self, file_id: str) -> StreamingResponse:
        file = self._store.file(file_id)
        chunks = chunks_of(self._store.cipher.open(self._store.path_of(file.id), "rb"))
        length = {"content-length": str(file.bytes)}
        return StreamingResponse(chunks, headers=length, media_type="application/octet-stream")

    def delete(self, file_id: str) -> JsonObject:
        self._store.delete(self._store.file(file_id).id)
        return {"id": file_id, "object": "file", "deleted": True}

    def create(self, body: Any, attempt: Attempt) -> JsonObject:
        if earlier := self._retried(attempt):
            return earlier.public()
        if not isinstance(body, dict):
            raise BadRequest(None, "The body must be a JSON object.")
        if (endpoint := endpoint_of(body.get("endpoint"))) is None:
            raise BadRequest("endpoint", f"must be one of {', '.join(ENDPOINTS)}.")
        if body.get("completion_window") != "24h":
            raise BadRequest("completion_window", "must be 24h.")
        file = self._store.files.get(str(body.get("input_file_id")))
        if file is None or file.purpose != "batch":
            raise BadRequest("input_file_id", "must name a file that was uploaded for a batch.")
        if not _is_metadata(metadata := body.get("metadata")):
            raise BadRequest("metadata", "must hold at most 16 texts of up to 512 characters.")
        expiry = body.get("output_expires_after") or {}
        seconds = expiry.get("seconds") if isinstance(expiry, dict) else ""
        if sum(not each.ended_at for each in self._store.batches.values()) >= MAX_RUNNING:
            message = f"{MAX_RUNNING} batches are running. Wait for one to end."
            raise GatewayError(429, "rate_limit_exceeded", message, retry=True)
        batch = StoredBatch(
            endpoint=endpoint,
            input_file_id=file.id,
            metadata=metadata,
            output_secs=_lifetime(seconds, "output_expires_after"),
            fingerprint=attempt.fingerprint,
            call_id=attempt.call_id,
        )
        self._store.save(batch)
        self._runner.start(batch)
        return batch.public()

    def batches(self, query: QueryParams) -> JsonObject:
        return _page(list(self._store.batches.values()), query, 20)

    def batch(self, batch_id: str) -> JsonObject:
        return self._store.batch(batch_id).public()

    def cancel(self, batch_id: str) -> JsonObject:
        self._runner.cancel(batch := self._store.batch(batch_id))
        return batch.public()

    def _retried(self, attempt: Attempt) -> StoredBatch | None:
        """Return the batch that an earlier attempt made. A second one would be paid for again."""
        for batch in reversed(self._store.batches.values()):
            age, is_alike = now() - batch.created_at, batch.fingerprint == attempt.fingerprint
            if batch.call_id != attempt.call_id:
                continue
            if attempt.call_id and age < WINDOW_SECS:
                if not is_alike:
                    message = "This Idempotency-Key was used for another batch. Give each its own."
                    raise BadRequest(None, message, "idempotency_key_reused")
                return batch
            if attempt.retries and is_alike and age < RETRY_WINDOW_SECS:
                return batch
        return None


def _page(records: Sequence[BatchFile | StoredBatch], query: QueryParams, size: int) -> JsonObject:
    """Return one page of `records`, which are oldest first."""
    size = _whole_number(query.get("limit", size), "limit", 1, MAX_PAGE)
    if query.get("order") != "asc":
        records = records[::-1]
    if after := query.get("after"):
        ids = [each.id for each in records]
        if after not in ids:
            raise BadRequest("after", "names nothing in this list.")
        records = records[ids.index(after) + 1 :]
    data = [each.public() for each in records[:size]]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return {"object": "list", "data": data, "has_more": len(records) > size} | ends


def _lifetime(seconds: object, param: str) -> int:
    if seconds is None:
        return RETENTION_SECS
    return _whole_number(seconds, f"{param}.seconds", MIN_LIFETIME_SECS, RETENTION_SECS)


def _whole_number(value: object, param: str, least: int, most: int) -> int:
    text = str(value)
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise BadRequest(param, f"must be a whole number from {least:,} to {most:,}.")
    return int(text)


def _is_metadata(value: Any) -> bool:
    if not isinstance(value, dict):
        return value is None
    texts = (*value, *value.values())
    return len(value) <= 16 and all(isinstance(text, str) and len(text) <= 512 for text in texts)
