"""Where a command's wallet key comes from."""

import getpass
import json
import os
import sys
from pathlib import Path

from piecework.chain.deployment import Deployment
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.keys import Wallet


class NoWallet(PieceworkError):
    """No key was given, or the one that was cannot be opened."""


def find_wallet(deployment: Deployment | None, role: str, key: str | bytes | None = None) -> Wallet:
    """`key`, else PIECEWORK_KEY, else PIECEWORK_KEYSTORE, else the development account `role`."""
    if key is not None:
        return Wallet(key)
    if (key := os.environ.get("PIECEWORK_KEY")) is not None and key.strip():
        try:
            return Wallet(key)
        except InvalidInput as error:
            raise NoWallet(f"PIECEWORK_KEY cannot be used. {error}") from None
    if keystore := os.environ.get("PIECEWORK_KEYSTORE"):
        return _open_keystore(Path(keystore).expanduser())
    if deployment is not None and deployment.is_development and role in deployment.accounts:
        return Wallet(deployment.accounts[role].key)
    raise NoWallet(
        f"There is no key for the {role}. Set PIECEWORK_KEY to one, "
        "or PIECEWORK_KEYSTORE to the path of an encrypted keystore file."
    )


def _open_keystore(path: Path) -> Wallet:
    from eth_account import Account  # Half a second to import, and rarely needed.

    not_a_keystore = NoWallet(
        f"{path} is not an encrypted keystore, such as geth or `cast wallet` writes."
    )
    try:
        keystore = json.loads(path.read_bytes())
    except OSError as error:
        raise NoWallet(f"Cannot read the keystore {path}: {error.strerror}.") from None
    except ValueError:
        keystore = None
    if not isinstance(keystore, dict) or not {"crypto", "Crypto"} & keystore.keys():
        raise not_a_keystore

    password = _password_for(path)
    try:
        return Wallet(bytes(Account.decrypt(keystore, password)))
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        if "MAC mismatch" in str(error):
            raise NoWallet(f"That password does not open the keystore {path}.") from None
        raise not_a_keystore from None


def _password_for(path: Path) -> str:
    if (password := os.environ.get("PIECEWORK_KEYSTORE_PASSWORD")) is not None:
        return password
    if sys.stdin is None or not sys.stdin.isatty():
        raise NoWallet(
            f"The keystore {path} needs a password, and there is no terminal to ask on: "
            "set PIECEWORK_KEYSTORE_PASSWORD."
        )
    return getpass.getpass(f"Password for {path}: ")
