"""The worker's folder: what must outlive a crash.

    state.json  the format's version, the chain and registry, the last capacity request
    jobs.db     for each job, the terms that an early claim was signed for, a result that is not
                settled yet, or how often it was resumed
    channels.db the channels' vouchers and charges, and recent responses (channels/store.py)
    claim-now   an empty file, there while another process waits for the worker to claim

Results and responses are kept encrypted, with keys that the worker does not hold.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from piecework.protocol.errors import PieceworkError
from piecework.runtime.coalesce import Coalescer
from piecework.runtime.files import write_atomically
from piecework.runtime.sqlite import SqliteFile
from piecework.runtime.state import Stored, check_deployment, lock_folder

log = logging.getLogger("piecework.worker")

HEADER_FILE, CHANNELS_FILE, CLAIM_REQUEST_FILE = "state.json", "channels.db", "claim-now"


class BadState(PieceworkError):
    """The worker's folder cannot be used."""


class FolderInUse(BadState):
    """Another process holds the folder's lock."""


_JOBS_FILE = SqliteFile(
    ["CREATE TABLE IF NOT EXISTS jobs (job_id TEXT PRIMARY KEY, record TEXT NOT NULL);"],
    BadState,
    "If it is damaged, delete it: its jobs are then run again.",
)


class CapacityRequest(BaseModel):
    n: int
    issued_at: int


class Header(Stored):
    chain_id: int
    job_registry: str
    capacity_request: CapacityRequest | None = None


class EarlyClaim(BaseModel):
    """A claim that was signed before its order was posted."""

    terms: str
    """The `terms_digest` of what was offered."""
    valid_until: int


class SavedJob(Stored):
    resumes: int = 0
    result: bytes | None = None
    completion_tok: int = 0
    early_claim: EarlyClaim | None = None


class StateFolder:
    """The folder, locked against other workers until `close()` or until the process dies."""

    def __init__(self, folder: Path, chain_id: int, job_registry: str) -> None:
        self._header_path = folder / HEADER_FILE
        in_use = FolderInUse(
            f"Another worker is using {folder}. Stop it first; `piecework dev` runs one "
            "unless it is given --no-worker."
        )
        with ExitStack() as opened:
            opened.enter_context(lock_folder(folder, if_held=in_use))
            self._header = self._open_header(chain_id, job_registry)
            self.jobs = SavedJobs(folder / "jobs.db")
            opened.callback(self.jobs.close)
            self.close = opened.pop_all().close

    @property
    def capacity_request(self) -> CapacityRequest | None:
        return self._header.capacity_request

    def save_capacity_request(self, request: CapacityRequest) -> None:
        self._header.capacity_request = request
        write_atomically(self._header_path, self._header.model_dump_json())

    def _open_header(self, chain_id: int, job_registry: str) -> Header:
        path = self._header_path
        if not path.exists():
            fresh = Header(chain_id=chain_id, job_registry=job_registry)
            write_atomically(path, fresh.model_dump_json())
        header = Header.parse(path.read_bytes(), path, BadState)
        if header is None:
            raise BadState(f"{path} is damaged. Delete it: saved results are kept apart from it.")
        its, ours = (header.chain_id, header.job_registry), (chain_id, job_registry)
        check_deployment(path.parent, its, ours, BadState, "Give the worker another folder.")
        return header


class SavedJobs:
    """The jobs table. Concurrent writes share one fsync, and a failed write is only logged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "worker-state")
        self._changes = Coalescer(self._commit, concurrency=1, max_items=2**32)
        self._db = _JOBS_FILE.open(path, check_same_thread=False)
        with _JOBS_FILE.errors(path), ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.job_ids = {job_id for (job_id,) in self._db.execute("SELECT job_id FROM jobs")}
            on_failure.pop_all()

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    async def load(self, job_id: str) -> SavedJob:
        """Return a job's record. A damaged one counts as empty, since the job can be run again."""
        query = "SELECT record FROM jobs WHERE job_id = ?"
        try:
            row = await self._in_thread(lambda: self._db.execute(query, [job_id]).fetchone())
        except sqlite3.Error:
            row = None
        return (row and SavedJob.parse(row[0], self._path, BadState)) or SavedJob()

    async def save(self, job_id: str, job: SavedJob) -> bool:
        """Write a job's record, and return whether it is on disk."""
        return await self._changes((job_id, job))

    async def discard(self, job_id: str) -> None:
        await self._changes((job_id, None))

    async def _commit(self, changes: list[tuple[str, SavedJob | None]]) -> list[bool]:
        latest = dict(changes)
        saved = {job_id: job.model_dump_json() for job_id, job in latest.items() if job}
        gone = latest.keys() - saved.keys()

        def write() -> None:
            with self._db:
                self._db.executemany("REPLACE INTO jobs VALUES (?, ?)", saved.items())
                self._db.executemany("DELETE FROM jobs WHERE job_id = ?", zip(gone))

        try:
            await self._in_thread(write)
        except sqlite3.Error as error:  # a full disk is no reason to lose a job
            log.warning("Could not save %d job(s), which continue: %s.", len(latest), error)
            return [False] * len(changes)
        self.job_ids.update(saved)
        self.job_ids -= gone
        return [True] * len(changes)

    async def _in_thread(self, work: Callable[[], Any]) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
