"""Recognises keys that are public or stored unencrypted, and rejects them on other chains."""

import hashlib
import hmac
import secrets
from functools import cache

import coincurve

from piecework.keys.accounts import DEVELOPMENT_CHAIN_ID, ChainAccounts, development_addresses
from piecework.keys.wallet import CURVE_ORDER, Wallet
from piecework.protocol.errors import PieceworkError

# A random key starts so once in 2^64 times, and the other 192 bits still outlast the curve.
_MARK = bytes.fromhex("de7de7de7de7de70")
_LEAST_KEY = 2**160
_LEAST_DISTINCT_BYTES = 9
_SMALL_KEYS = 256
_TEST_MNEMONIC = b"test " * 11 + b"junk"
_TEST_ACCOUNTS = 100
_HARDENED = 2**31

_GUESSABLE = "anyone can guess it"
_OF_DEV = "`piecework dev` made it, and keeps it unencrypted"


class DevelopmentKey(PieceworkError):
    """A development key, or its address, was given for another chain."""


def new_development_wallet() -> Wallet:
    """Return a random key with a marker, so that it is recognised anywhere."""
    return Wallet(_MARK + secrets.token_bytes(32 - len(_MARK)))


def reject_development_key(
    wallet: Wallet, chain_id: int, deployment: ChainAccounts | None = None
) -> None:
    if chain_id != DEVELOPMENT_CHAIN_ID and (why := flaw_in_key(wallet, deployment)):
        raise DevelopmentKey(
            f"The key of {wallet.address} is a development key: {why}. It is rejected on chain "
            f"{chain_id}. Make another with `piecework keys new`."
        )


def reject_development_address(
    address: str, chain_id: int, deployment: ChainAccounts | None = None
) -> None:
    if chain_id != DEVELOPMENT_CHAIN_ID and (why := _flaw_in_address(address, deployment)):
        raise DevelopmentKey(
            f"{address} belongs to a development key: {why}. It is rejected on chain {chain_id}. "
            "Name the address of a key from `piecework keys new`, or of a multisig."
        )


def flaw_in_key(wallet: Wallet, deployment: ChainAccounts | None = None) -> str | None:
    """Return why a key is unsafe outside development, or None."""
    secret, number = wallet.secret, int.from_bytes(wallet.secret)
    if secret.startswith(_MARK):
        return _OF_DEV
    if min(number, CURVE_ORDER - number) < _LEAST_KEY or len(set(secret)) < _LEAST_DISTINCT_BYTES:
        return _GUESSABLE
    return _flaw_in_address(wallet.address, deployment)


def _flaw_in_address(address: str, deployment: ChainAccounts | None) -> str | None:
    # An address shows no mark, and neither does a key that version 0.1.0 made.
    if address in development_addresses(deployment):
        return _OF_DEV
    return _known_addresses().get(address)


@cache
def _known_addresses() -> dict[str, str]:
    small = [number.to_bytes(32) for number in range(1, _SMALL_KEYS + 1)]
    public = "it is one of anvil's and Hardhat's, which everybody has"
    known = {Wallet(key).address: _GUESSABLE for key in small}
    return known | {Wallet(key).address: public for key in _test_keys()}


def _test_keys() -> list[bytes]:
    """Derive BIP-32's m/44'/60'/0'/0/n. eth-account takes seconds to derive as many."""
    seed = hashlib.pbkdf2_hmac("sha512", _TEST_MNEMONIC, b"mnemonic", 2048)
    node = hmac.digest(b"Bitcoin seed", seed, "sha512")
    for index in (_HARDENED + 44, _HARDENED + 60, _HARDENED, 0):
        node = _child(node, index)
    return [_child(node, index)[:32] for index in range(_TEST_ACCOUNTS)]


def _child(node: bytes, index: int) -> bytes:
    """Derive a BIP-32 child. A node is a key followed by its chain code."""
    key = coincurve.PrivateKey(node[:32])
    parent = b"\0" + key.secret if index >= _HARDENED else key.public_key.format()
    mixed = hmac.digest(node[32:], parent + index.to_bytes(4), "sha512")
    return key.add(mixed[:32]).secret + mixed[32:]
