"""The worker's folder: what must outlive a crash.

    state.json          the format's version, the chain and registry, the last capacity request
    jobs/<job id>.json  a result that is not settled yet, or how often the job was resumed

Results are kept as they are sent, sealed to their client, so nothing here is secret.
"""

import json
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from piecework.chain.files import write_atomically
from piecework.protocol.errors import PieceworkError

VERSION = 1


class BadState(PieceworkError):
    """The worker's folder cannot be used."""


class CapacityRequest(BaseModel):
    n: int
    issued_at: int


class Header(BaseModel):
    version: int = VERSION
    chain_id: int
    job_registry: str
    capacity_request: CapacityRequest | None = None


class SavedJob(BaseModel):
    version: int = VERSION
    resumes: int = 0
    result: bytes | None = None
    completion_tok: int = 0


Record = TypeVar("Record", Header, SavedJob)


class StateFolder:
    """Holds the folder against other workers until `close()`, or until the process dies."""

    def __init__(self, folder: Path, chain_id: int, job_registry: str) -> None:
        self._header_path = folder / "state.json"
        self._jobs = folder / "jobs"
        self._jobs.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise BadState(
                f"Another worker is using {folder}. Stop it first; `piecework dev` runs one "
                "unless it is given --no-worker."
            ) from None
        try:
            self._header = self._open_header(Header(chain_id=chain_id, job_registry=job_registry))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    @property
    def capacity_request(self) -> CapacityRequest | None:
        return self._header.capacity_request

    def save_capacity_request(self, request: CapacityRequest) -> None:
        self._header.capacity_request = request
        _write(self._header_path, self._header)

    def job_ids(self) -> list[str]:
        return [path.stem for path in self._jobs.glob(f"0x{'[0-9a-f]' * 64}.json")]

    def load(self, job_id: str) -> SavedJob:
        """A damaged record counts as none, since the job can be run again."""
        return _read(self._path_of(job_id), SavedJob) or SavedJob()

    def save(self, job_id: str, job: SavedJob) -> None:
        _write(self._path_of(job_id), job)

    def discard(self, job_id: str) -> None:
        self._path_of(job_id).unlink(missing_ok=True)

    def _path_of(self, job_id: str) -> Path:
        return self._jobs / f"{job_id}.json"

    def _open_header(self, fresh: Header) -> Header:
        path = self._header_path
        if not path.exists():
            _write(path, fresh)
        header = _read(path, Header)
        if header is None:
            raise BadState(f"{path} is damaged. Delete it: saved results are kept apart from it.")
        if (header.chain_id, header.job_registry) != (fresh.chain_id, fresh.job_registry):
            raise BadState(
                f"{path.parent} belongs to registry {header.job_registry} on chain "
                f"{header.chain_id}, and this deployment is {fresh.job_registry} on chain "
                f"{fresh.chain_id}. Give the worker another folder."
            )
        return header


def _write(path: Path, record: BaseModel) -> None:
    write_atomically(path, record.model_dump_json().encode())


def _read(path: Path, kind: type[Record]) -> Record | None:
    try:
        fields = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise BadState(f"{path} is in format {version}, and {VERSION} is known. Upgrade piecework.")
    try:
        return kind.model_validate(fields) if version == VERSION else None
    except ValidationError:
        return None
