"""Decrypting the keystores of geth, Foundry and ethers. No I/O.

eth-account reads only version 3, in its strictest spelling. geth also reads its own version 1 and
presale wallets, and ethers takes names in any letter case and numbers as text.
"""

import hashlib
import hmac
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from Crypto.Cipher import AES
from Crypto.Protocol.KDF import scrypt
from Crypto.Util.Padding import unpad

from piecework.keys.wallet import Wallet
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import keccak

Keystore = dict[str, Any]
"""A keystore's JSON, with every name in lower case."""

# geth's standard is 256 MiB, and 2**21 for n * r * p.
_MAX_SCRYPT_BYTES = 4 * 2**30
_MAX_SCRYPT_WORK = 2**28
# For r * p, which takes time whatever n is. geth's largest is 48.
_MAX_SCRYPT_BLOCKS = 2**15
_MAX_PBKDF2_ROUNDS = 10**8
_PRESALE_ROUNDS = 2_000
# Both functions' first 32 bytes are the same whatever `dklen` is, and no more are used.
_DERIVED_BYTES = 32


class BadKeystore(Exception):
    """No password could open it. The message says why, and holds no secret."""


def label_of(keystore: Keystore) -> str | None:
    """Return the address that a keystore says it holds, if it says."""
    digits = str(keystore.get("address") or keystore.get("ethaddr")).lower().removeprefix("0x")
    return f"0x{digits}" if re.fullmatch("[0-9a-f]{40}", digits) else None


def decrypter(keystore: Keystore) -> Callable[[bytes], Wallet | None]:
    """Check the keystore, and return a function from a password to its key, or to None."""
    if "crypto" not in keystore:
        return _presale_decrypter(keystore)
    if str(keystore.get("version")) == "4":
        raise BadKeystore("it is version 4, which holds a validator's BLS key and not a wallet's")
    derive = _key_derivation(keystore)
    ciphertext, mac = _bytes(keystore, "crypto.ciphertext"), _bytes(keystore, "crypto.mac")
    # eth-keyfile drops an IV's leading zeros.
    iv = _bytes(keystore, "crypto.cipherparams.iv").rjust(AES.block_size, b"\0")
    is_first_version = str(keystore.get("version")) == "1"
    if not is_first_version and _text(keystore, "crypto.cipher") != "aes-128-ctr":
        raise BadKeystore("its cipher is not aes-128-ctr")

    def decrypt(password: bytes) -> Wallet | None:
        derived = derive(password)
        if not hmac.compare_digest(keccak(derived[16:] + ciphertext), mac):
            return None
        try:
            if is_first_version:
                key = _cbc_decrypt(keccak(derived[:16])[:16], iv, ciphertext)
            else:
                cipher = AES.new(derived[:16], AES.MODE_CTR, nonce=b"", initial_value=iv)
                key = cipher.decrypt(ciphertext)
            # Early geth dropped a key's leading zeros.
            wallet = Wallet(key.rjust(32, b"\0"))
        except (ValueError, InvalidInput):
            raise BadKeystore("what it holds is not a wallet key") from None
        # The MAC leaves out the IV, so damage there would give another key without a word.
        if label_of(keystore) not in (None, wallet.address):
            raise BadKeystore("it holds another key than it names. Restore a backup")
        return wallet

    return decrypt


def _presale_decrypter(keystore: Keystore) -> Callable[[bytes], Wallet | None]:
    """Return a presale wallet's decrypter. With no MAC, its address checks the password."""
    sealed, address = _bytes(keystore, "encseed"), label_of(keystore)
    if address is None:
        raise _damaged("ethaddr")
    if len(sealed) < 2 * AES.block_size or len(sealed) % AES.block_size:
        raise _damaged("encseed")

    def decrypt(password: bytes) -> Wallet | None:
        key = hashlib.pbkdf2_hmac("sha256", password, password, _PRESALE_ROUNDS, 16)
        try:
            wallet = Wallet(keccak(_cbc_decrypt(key, sealed[:16], sealed[16:])))
        except ValueError:
            return None
        return wallet if wallet.address == address else None

    return decrypt


def _key_derivation(keystore: Keystore) -> Callable[[bytes], bytes]:
    kdf, salt = _text(keystore, "crypto.kdf"), _bytes(keystore, "crypto.kdfparams.salt")
    if kdf == "pbkdf2":
        rounds = _count(keystore, "crypto.kdfparams.c")
        digest = _text(keystore, "crypto.kdfparams.prf").removeprefix("hmac-")
        if digest not in ("sha256", "sha512"):
            raise BadKeystore("its prf is neither hmac-sha256 nor hmac-sha512")
        if rounds > _MAX_PBKDF2_ROUNDS:
            raise BadKeystore(f"its kdfparams ask for over {_MAX_PBKDF2_ROUNDS:,} rounds")
        return lambda password: hashlib.pbkdf2_hmac(digest, password, salt, rounds, _DERIVED_BYTES)
    if kdf != "scrypt":
        raise BadKeystore("its kdf is neither scrypt nor pbkdf2")
    n, r, p = (_count(keystore, f"crypto.kdfparams.{name}") for name in "nrp")
    if n.bit_count() != 1:
        raise _damaged("crypto.kdfparams.n")
    if r * p > _MAX_SCRYPT_BLOCKS:
        raise BadKeystore(f"its kdfparams have r times p over {_MAX_SCRYPT_BLOCKS:,}")
    if 128 * n * r > _MAX_SCRYPT_BYTES or n * r * p > _MAX_SCRYPT_WORK:
        raise BadKeystore("its kdfparams ask for over 4 GiB of memory, or 128 times geth's work")

    def derive(password: bytes) -> bytes:
        # Not hashlib's: OpenSSL rejects n = 2**18 with r = 1, which the format's own example has.
        try:
            return scrypt(password, salt, _DERIVED_BYTES, n, r, p)  # type: ignore[arg-type,return-value]
        except (ValueError, MemoryError):
            raise BadKeystore(f"it needs {128 * n * r >> 20:,} MiB of free memory") from None

    return derive


def _cbc_decrypt(key: bytes, iv: bytes, ciphertext: bytes) -> bytes:
    return unpad(AES.new(key, AES.MODE_CBC, iv).decrypt(ciphertext), AES.block_size)


def _field(keystore: Keystore, path: str) -> object:
    value: object = keystore
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _text(keystore: Keystore, path: str) -> str:
    if isinstance(value := _field(keystore, path), str):
        return value.lower()
    raise _damaged(path)


def _bytes(keystore: Keystore, path: str) -> bytes:
    with suppress(ValueError):
        return bytes.fromhex(_text(keystore, path).removeprefix("0x"))
    raise _damaged(path)


def _count(keystore: Keystore, path: str) -> int:
    if digits := re.fullmatch(r"([1-9][0-9]{0,19})(\.0)?", str(_field(keystore, path))):
        return int(digits[1])
    raise _damaged(path)


def _damaged(path: str) -> BadKeystore:
    return BadKeystore(f"its {path} is damaged or missing. Restore a backup")
