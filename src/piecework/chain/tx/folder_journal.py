"""A sender's journal in a folder."""

import asyncio
from pathlib import Path

from piecework.runtime.files import write_atomically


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
