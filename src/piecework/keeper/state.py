"""The keeper's folder.

    state.json        the format's version, the chain and registry, and what was spent unpaid
    journal/<name>    signed transactions that are not final yet
    index.db          the logs of the jobs that are still alive, which the chain can give again

Nothing here is secret.
"""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from piecework.chain.files import write_atomically
from piecework.keeper.spending import Spending
from piecework.protocol.errors import PieceworkError

VERSION = 1


class BadState(PieceworkError):
    """The keeper's folder cannot be used."""


class Saved(BaseModel):
    version: int = VERSION
    chain_id: int
    automation_registry: str
    spending: Spending = Spending()


class FolderJournal:
    """Keeps each of the transaction sender's records in a file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def load(self) -> dict[str, str]:
        files = self._folder.glob("*.json")
        return {file.stem: file.read_text(errors="replace") for file in files}

    async def save(self, key: str, record: str) -> None:
        await asyncio.to_thread(write_atomically, self._folder / f"{key}.json", record)

    async def delete(self, key: str) -> None:
        (self._folder / f"{key}.json").unlink(missing_ok=True)


class KeeperFolder:
    def __init__(self, folder: Path, chain_id: int, registry: str) -> None:
        self.journal = FolderJournal(folder / "journal")
        self.index_path = folder / "index.db"
        self._path = folder / "state.json"
        if self._path.exists():
            self._saved = _load(self._path)
        else:
            self._saved = Saved(chain_id=chain_id, automation_registry=registry)
            self.save()
        if (self._saved.chain_id, self._saved.automation_registry) != (chain_id, registry):
            raise BadState(
                f"{folder} belongs to registry {self._saved.automation_registry} on chain "
                f"{self._saved.chain_id}, and this deployment is {registry} on chain {chain_id}. "
                "Give the keeper another folder."
            )

    @property
    def spending(self) -> Spending:
        return self._saved.spending

    def save(self) -> None:
        write_atomically(self._path, self._saved.model_dump_json())


@contextmanager
def open_folder(folder: Path, chain_id: int, registry: str) -> Iterator[KeeperFolder]:
    """Hold the folder against other keepers until the block ends, or the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BadState(
            f"Another keeper is using {folder}. Stop it first; `piecework dev` runs one unless it "
            "is given --no-keeper."
        ) from None
    try:
        yield KeeperFolder(folder, chain_id, registry)
    finally:
        lock.release()


def _load(path: Path) -> Saved:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["version"]) > VERSION:
            raise BadState(
                f"{path} is in format {version}, and {VERSION} is known. Upgrade piecework."
            )
        return Saved.model_validate(fields)
    except (ValueError, KeyError, TypeError):
        raise BadState(
            f"{path} is damaged. Delete it: the keeper will forget only what it has spent today."
        ) from None
