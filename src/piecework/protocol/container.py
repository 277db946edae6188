"""The container: a task, sealed so that one recipient can read it for one owner's job.

    container = 0x01 ‖ seal(recipient, seed) ‖ secretbox(dek, plaintext)
    dek       = HKDF-SHA256(seed, info = "vorq-dek" ‖ owner)

Containers are public, so anyone can copy a wrap into an order of their own. Deriving the key
from the job's owner makes the copy useless.
"""

import hmac
import secrets
from collections.abc import Iterable
from typing import Literal, Protocol

from Crypto.Hash import keccak as streaming_keccak
from nacl.exceptions import CryptoError
from nacl.public import PrivateKey, PublicKey, SealedBox
from nacl.secret import SecretBox

from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import from_hex, keccak

VERSION = b"\x01"
WRAP_SIZE = 80  # the sealed seed
HEADER_SIZE = len(VERSION) + WRAP_SIZE
OVERHEAD = 121

ContainerFault = Literal["too_short", "bad_version", "commitment_mismatch"]


class BadContainer(PieceworkError):
    def __init__(self, code: ContainerFault, message: str) -> None:
        super().__init__(message)
        self.code = code


class SealError(PieceworkError):
    """A key cannot seal, or does not open what was sealed."""


class LocalKey(Protocol):
    @property
    def secret(self) -> bytes: ...
    def sign_text(self, text: str) -> bytes: ...


def result_key_of(wallet: LocalKey) -> PrivateKey:
    """Derive the key that a wallet's results are sealed to. The wallet can always recover it."""
    return PrivateKey(keccak(wallet.sign_text("VORQ-ENC-V1")))


def box_key_of(operator: LocalKey) -> PrivateKey:
    """Derive a provider's default box key: from the secret, since a signature can be phished."""
    return PrivateKey(_hkdf(operator.secret, b"piecework-box-key-v1"))


def seal(recipient: bytes, message: bytes) -> bytes:
    try:
        return SealedBox(PublicKey(recipient)).encrypt(message)
    except CryptoError:
        raise SealError("The recipient's key is not a usable X25519 public key.") from None


def unseal(key: PrivateKey, sealed: bytes) -> bytes:
    try:
        return SealedBox(key).decrypt(sealed)
    except CryptoError:
        raise SealError("This was sealed to another key, or is damaged.") from None


def derive_dek(seed: bytes, owner: str) -> bytes:
    return _hkdf(seed, b"vorq-dek" + from_hex(owner))


def seal_container(plaintext: bytes, owner: str, recipient: bytes) -> bytes:
    seed = secrets.token_bytes(32)
    return VERSION + seal(recipient, seed) + SecretBox(derive_dek(seed, owner)).encrypt(plaintext)


def open_container(container: bytes, owner: str, box_key: PrivateKey) -> bytes:
    """Decrypt a container. `owner` must be the job's, as the chain records it."""
    return decrypt_container(container, derive_dek(unseal(box_key, wrap_of(container)), owner))


def wrap_of(container: bytes) -> bytes:
    return container[len(VERSION) : HEADER_SIZE]


def decrypt_container(container: bytes, dek: bytes) -> bytes:
    try:
        return SecretBox(dek).decrypt(container[HEADER_SIZE:])
    except CryptoError:
        raise SealError("The task was sealed for another owner's job, or is damaged.") from None


def commitment_of(container: bytes) -> bytes:
    """Return a container's commitment, which is the order's `c`."""
    return commitment_of_parts(container[:HEADER_SIZE], [container[HEADER_SIZE:]])


def commitment_of_parts(header: bytes, ciphertext: Iterable[bytes]) -> bytes:
    """Return the commitment of a container that is read in chunks."""
    if len(header) < HEADER_SIZE:
        raise BadContainer("too_short", f"A container has at least {HEADER_SIZE} bytes.")
    if header[:1] != VERSION:
        raise BadContainer("bad_version", f"Container version {header[0]} is unknown; 1 is known.")
    digest = streaming_keccak.new(digest_bits=256)
    for chunk in ciphertext:
        digest.update(chunk)
    return commitment_of_wrap(wrap_of(header), digest.digest())


def commitment_of_wrap(seed_wrap: bytes, ciphertext_hash: bytes) -> bytes:
    """Return the commitment from the sealed seed and the ciphertext's hash."""
    return keccak(VERSION + seed_wrap + ciphertext_hash)


def require_commitment(actual: bytes, ordered: bytes) -> None:
    if actual != ordered:
        raise BadContainer("commitment_mismatch", "The container is not the one that `c` names.")


def _hkdf(secret: bytes, info: bytes) -> bytes:
    """Derive 32 bytes by RFC 5869 with SHA-256 and no salt, which takes two HMACs."""
    return hmac.digest(hmac.digest(bytes(32), secret, "sha256"), info + b"\x01", "sha256")
