"""The worker's environment variables."""

import re

from nacl.public import PrivateKey
from pydantic import Field

from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex
from piecework.runtime.settings import Settings


class WorkerSettings(Settings):
    box_key: str = Field(default="", repr=False)
    """The X25519 secret key that opens tasks, in hex. The default is derived from the wallet."""
    model_dir: str | None = None
    """A folder with the built-in embedder's files, in place of a download."""
    backend_key: str = Field(default="", repr=False)
    """The API key of the server given with `--backend`."""

    def parse_box_key(self) -> PrivateKey | None:
        if not re.fullmatch("((0x)?[0-9a-f]{64})?", text := self.box_key.lower()):
            raise InvalidInput(
                "PIECEWORK_BOX_KEY is not an X25519 secret key, which is 64 hex digits."
            )
        return PrivateKey(from_hex(text)) if text else None
