"""A session's encryption: libsodium's `crypto_kx` on ephemeral keys, then its `secretstream`.

    client: version ‖ client key
    worker: version ‖ worker key ‖ stream header ‖ the operator's signature of the session id
    client: stream header

The session id is the hash of both keys, so a relay that swaps one breaks the signature. The keys
are never stored, which gives forward secrecy. `secretstream` detects any record that is changed,
dropped, reordered or replayed, and a call's receipt shows that its response was not cut short.
"""

import hashlib
from collections.abc import Callable

from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from piecework.protocol.channels.frames import ProtocolError

VERSION = b"\x01"
MAX_PLAINTEXT_BYTES = 64 * 2**10
MAX_RECORD_BYTES = MAX_PLAINTEXT_BYTES + sodium.crypto_secretstream_xchacha20poly1305_ABYTES

_KEY_BYTES, _SIGNATURE_BYTES = 32, 65
_HEADER_BYTES = sodium.crypto_secretstream_xchacha20poly1305_HEADERBYTES


class Cipher:
    """Encrypts one end's records, and decrypts the other's, each in order."""

    def __init__(self, session_id: bytes, receiving_key: bytes, sending_key: bytes) -> None:
        self.session_id = session_id
        self._receiving_key = receiving_key
        self._receiving = sodium.crypto_secretstream_xchacha20poly1305_state()
        self._sending = sodium.crypto_secretstream_xchacha20poly1305_state()
        self.header = sodium.crypto_secretstream_xchacha20poly1305_init_push(
            self._sending, sending_key
        )

    def accept_header(self, header: bytes) -> None:
        """Start decrypting the stream that the other end's `header` begins."""
        if len(header) != _HEADER_BYTES:
            raise ProtocolError("The handshake's last message has the wrong length.")
        sodium.crypto_secretstream_xchacha20poly1305_init_pull(
            self._receiving, header, self._receiving_key
        )

    def encrypt(self, plaintext: bytes) -> bytes:
        return sodium.crypto_secretstream_xchacha20poly1305_push(self._sending, plaintext)

    def decrypt(self, record: bytes) -> bytes:
        try:
            return sodium.crypto_secretstream_xchacha20poly1305_pull(self._receiving, record)[0]
        except CryptoError:
            raise ProtocolError("A record was changed, dropped, reordered or replayed.") from None


class ClientHandshake:
    def __init__(self) -> None:
        self._public, self._secret = sodium.crypto_kx_keypair()
        self.hello = VERSION + self._public

    def finish(self, reply: bytes) -> tuple[Cipher, bytes]:
        """Return the cipher, and the signature of its session id, which the caller must check."""
        worker_key, rest = _split_key(reply, _HEADER_BYTES + _SIGNATURE_BYTES)
        try:
            keys = sodium.crypto_kx_client_session_keys(self._public, self._secret, worker_key)
        except CryptoError:
            raise ProtocolError("The worker's session key is not a valid one.") from None
        cipher = Cipher(_session_id(self._public, worker_key), *keys)
        cipher.accept_header(rest[:_HEADER_BYTES])
        return cipher, rest[_HEADER_BYTES:]


def answer_hello(hello: bytes, sign: Callable[[bytes], bytes]) -> tuple[Cipher, bytes]:
    """Return the worker's cipher and its reply. `sign` is given the session id."""
    client_key, _ = _split_key(hello, 0)
    public, secret = sodium.crypto_kx_keypair()
    try:
        keys = sodium.crypto_kx_server_session_keys(public, secret, client_key)
    except CryptoError:
        raise ProtocolError("The client's session key is not a valid one.") from None
    cipher = Cipher(_session_id(client_key, public), *keys)
    return cipher, VERSION + public + cipher.header + sign(cipher.session_id)


def _split_key(message: bytes, rest_bytes: int) -> tuple[bytes, bytes]:
    if message[:1] != VERSION or len(message) != 1 + _KEY_BYTES + rest_bytes:
        raise ProtocolError(f"The other end does not speak version {VERSION[0]} of the protocol.")
    return message[1 : 1 + _KEY_BYTES], message[1 + _KEY_BYTES :]


def _session_id(client_key: bytes, worker_key: bytes) -> bytes:
    return hashlib.sha256(VERSION + client_key + worker_key).digest()
