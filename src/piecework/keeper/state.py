"""The keeper's folder.

    state.json        the format's version, the chain and registry, and what was spent unpaid
    journal/<name>    signed transactions that are not final yet
    index.db          the logs of the jobs that are still alive, which the chain can give again

Nothing here is secret.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from piecework.chain.tx.folder_journal import FolderJournal
from piecework.keeper.spending import Spending
from piecework.protocol.errors import PieceworkError
from piecework.runtime.files import write_atomically
from piecework.runtime.state import Stored, check_deployment, lock_folder


class KeeperStateError(PieceworkError):
    """The keeper's folder cannot be used."""


class Saved(Stored):
    chain_id: int
    automation_registry: str
    spending: Spending = Spending()


class KeeperFolder:
    def __init__(self, folder: Path, chain_id: int, registry: str) -> None:
        self.journal = FolderJournal(folder / "journal")
        self.index_path = folder / "index.db"
        self._path = folder / "state.json"
        if not self._path.exists():
            self._saved = Saved(chain_id=chain_id, automation_registry=registry)
            self.save()
        elif saved := Saved.parse(self._path.read_bytes(), self._path, KeeperStateError):
            self._saved = saved
        else:
            raise KeeperStateError(
                f"{self._path} is damaged. Delete it: the keeper will forget only what it has "
                "spent today."
            )
        its = (self._saved.chain_id, self._saved.automation_registry)
        check_deployment(
            folder, its, (chain_id, registry), KeeperStateError, "Give the keeper another folder."
        )

    @property
    def spending(self) -> Spending:
        return self._saved.spending

    def save(self) -> None:
        write_atomically(self._path, self._saved.model_dump_json())


@contextmanager
def open_folder(folder: Path, chain_id: int, registry: str) -> Iterator[KeeperFolder]:
    """Hold the folder against other keepers until the block ends, or the process dies."""
    in_use = KeeperStateError(
        f"Another keeper is using {folder}. Stop it first; `piecework dev` runs one unless it "
        "is given --no-keeper."
    )
    with lock_folder(folder, if_held=in_use):
        yield KeeperFolder(folder, chain_id, registry)
