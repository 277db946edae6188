"""What the transaction sender needs of a key."""

from typing import Protocol


class Signer(Protocol):
    address: str

    def sign(self, digest: bytes) -> bytes:
        """Return `r ‖ s ‖ v`, the same each time: the journal keeps hashes, not signatures."""
