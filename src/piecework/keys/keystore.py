"""Where a command's wallet key comes from, and the encrypted files that hold keys."""

import getpass
import json
import os
import re
import sys
import unicodedata
from pathlib import Path
from typing import Literal

from piecework.keys.accounts import DEVELOPMENT_CHAIN_ID, ChainAccounts
from piecework.keys.development import reject_development_key
from piecework.keys.keystore_formats import BadKeystore, Keystore, decrypter
from piecework.keys.settings import KeySettings
from piecework.keys.wallet import Wallet
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.runtime.files import write_new

SCRYPT_COST = 2**18  # geth's standard: 256 MiB, and about a second
_MAX_FILE_BYTES = 65_536
_FORMS: tuple[Literal["NFKC", "NFC", "NFD"], ...] = ("NFKC", "NFC", "NFD")
_PASSWORD = "PIECEWORK_KEYSTORE_PASSWORD"
_PASSWORD_FILE = "PIECEWORK_KEYSTORE_PASSWORD_FILE"


class NoWallet(PieceworkError):
    """No key was given, or the one that was cannot be opened."""


def find_wallet(
    deployment: ChainAccounts | None, role: str, key: str | bytes | None = None
) -> Wallet:
    """Return `key`, else PIECEWORK_KEY, else PIECEWORK_KEYSTORE, else dev account `role`."""
    wallet = given_wallet() if key is None else Wallet(key)
    if wallet is not None:
        if deployment is not None:
            reject_development_key(wallet, deployment.chain_id, deployment)
        return wallet
    if deployment and deployment.chain_id == DEVELOPMENT_CHAIN_ID and role in deployment.accounts:
        return Wallet(deployment.accounts[role].key)
    raise NoWallet(
        f"There is no key for the {role}. Set PIECEWORK_KEY to one, "
        "or PIECEWORK_KEYSTORE to the path of an encrypted keystore file."
    )


def find_relayer_wallets(deployment: ChainAccounts) -> list[Wallet]:
    """Return the usual key if one is set, then the extra relayer keys and keystores."""
    wallets = [given_wallet()]
    settings = KeySettings.from_environment()
    keys = settings.relayer_keys.replace(",", " ").split()
    for number, key in enumerate(keys, 1):
        try:
            wallets.append(Wallet(key))
        except InvalidInput as error:
            message = f"Key {number} of PIECEWORK_RELAYER_KEYS cannot be used. {error}"
            raise NoWallet(message) from None
    paths = map(str.strip, re.split("[,\n]", settings.relayer_keystores))
    wallets += [open_keystore(Path(path)) for path in paths if path]

    # Two senders on one key would take each other's nonces.
    distinct = list({wallet.address: wallet for wallet in wallets if wallet}.values())
    for wallet in distinct:
        reject_development_key(wallet, deployment.chain_id, deployment)
    return distinct or [find_wallet(deployment, "relayer")]


def given_wallet() -> Wallet | None:
    """Return the key that the environment names, if it names one."""
    settings = KeySettings.from_environment()
    if settings.key.strip():
        try:
            return Wallet(settings.key)
        except InvalidInput as error:
            raise NoWallet(f"PIECEWORK_KEY cannot be used. {error}") from None
    return open_keystore(Path(settings.keystore)) if settings.keystore else None


def open_keystore(path: Path) -> Wallet:
    try:
        decrypt = decrypter(read_keystore(path))
        passwords = _given_passwords() or [_ask(f"Password for {path}: ", path)]
        for spelling in _spellings(passwords):
            if wallet := decrypt(spelling):
                return wallet
    except BadKeystore as error:
        raise NoWallet(f"Cannot open the keystore {path}: {error}.") from None
    raise NoWallet(f"That password does not open the keystore {path}.{_hint(passwords[0])}")


def read_keystore(path: Path) -> Keystore:
    """Return a keystore's fields, still encrypted."""

    def parse(text: str | bytes) -> object:
        return json.loads(text, object_pairs_hook=lambda pairs: {k.lower(): v for k, v in pairs})

    try:
        with _file_name(path).open("rb") as file:
            keystore = parse(file.read(_MAX_FILE_BYTES))
        # ethers returns a keystore as text, which scripts often pass to JSON.stringify again.
        if isinstance(keystore, str):
            keystore = parse(keystore)
    except OSError as error:
        raise NoWallet(f"Cannot read the keystore {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        keystore = None
    if not isinstance(keystore, dict) or not {"crypto", "encseed"} & keystore.keys():
        raise _not_a_keystore(path)
    return keystore


def require_new_file(path: Path) -> None:
    if os.path.lexists(_file_name(path)):
        raise _exists(path)


def write_keystore(path: Path, wallet: Wallet) -> None:
    """Write a new version 3 Web3 Secret Storage file, under a new password."""
    from eth_account import Account  # Half a second to import, and rarely needed.

    require_new_file(path)
    password = _new_password(path)
    keystore = Account.encrypt(wallet.secret, password, kdf="scrypt", iterations=SCRYPT_COST)
    try:
        write_new(_file_name(path), json.dumps(keystore, indent=2) + "\n")
    except FileExistsError:
        raise _exists(path) from None


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def prompt_secret(prompt: str) -> str:
    try:
        return getpass.getpass(prompt)
    except EOFError:
        raise NoWallet("Nothing was typed.") from None


def _spellings(passwords: list[str]) -> list[bytes]:
    """Return the bytes that each password may have been when the keystore was written.

    geth and Foundry take it as typed, where an accent may be composed or not. ethers takes NFKC.
    """
    normal = [unicodedata.normalize(form, each) for form in _FORMS for each in passwords]
    spellings = (each.encode(errors="surrogateescape") for each in (*passwords, *normal))
    return list(dict.fromkeys(spellings))


def _hint(password: str) -> str:
    if not password:
        return " It is empty."
    if not _is_text(password):
        return " It is not UTF-8 text."
    return " It starts or ends with a space." if password != password.strip() else ""


def _is_text(password: str) -> bool:
    """Return whether a password is UTF-8. NULs suggest UTF-16, and surrogates other bytes."""
    return not re.search("[\0\ud800-\udfff]", password)


def _new_password(path: Path) -> str:
    if given := _given_passwords():
        password = given[0]
    else:
        password = _ask(f"New password for {path}: ", path)
        if password and _ask("The same again: ", path) != password:
            raise NoWallet("The two passwords differ. Nothing was written.")
    if not password:
        raise NoWallet("An empty password protects nothing. Choose one.")
    if not _is_text(password):
        raise NoWallet("The password is not UTF-8 text. Nothing was written.")
    return password


def _given_passwords() -> list[str]:
    """Return the password in the settings, if any, and then how other tools read its file."""
    settings = KeySettings.from_environment()
    password, file = settings.keystore_password, settings.keystore_password_file
    if not file:
        if password is None:
            return []
        # In an ASCII locale, the environment's UTF-8 has not been decoded.
        return [password.encode(errors="surrogateescape").decode(errors="surrogateescape")]
    if password:
        raise NoWallet(f"Both {_PASSWORD} and {_PASSWORD_FILE} are set. Unset one.")
    try:
        with Path(file).expanduser().open("rb") as source:
            text = source.read(_MAX_FILE_BYTES).decode(errors="surrogateescape")
    except OSError as error:
        # The variable's value is not repeated: it may be the password itself.
        raise NoWallet(
            f"Cannot read a password from the file that {_PASSWORD_FILE} names: "
            f"{str(error.strerror).lower()}."
        ) from None
    first_line = re.split("[\r\n]", text.removeprefix("\ufeff"))[0]
    as_geth, as_foundry = text.split("\n")[0].rstrip("\r"), text.rstrip()
    return [first_line, as_geth, as_foundry, first_line.rstrip()]


def _ask(prompt: str, path: Path) -> str:
    if not has_terminal():
        raise NoWallet(
            f"The keystore {path} needs a password, and there is no terminal to ask on: "
            f"set {_PASSWORD} or {_PASSWORD_FILE}."
        )
    return prompt_secret(prompt)


def _file_name(path: Path) -> Path:
    if re.fullmatch("(0x)?[0-9a-f]{64}", str(path).strip().lower()):
        raise NoWallet(
            "That is a key, where a keystore's file name belongs. `piecework keys import FILE` "
            "asks for the key. Your shell's history may now hold this one."
        )
    return path.expanduser()


def _exists(path: Path) -> InvalidInput:
    return InvalidInput(f"{path} exists, and a keystore replaces nothing. Name a new file.")


def _not_a_keystore(path: Path) -> NoWallet:
    return NoWallet(
        f"{path} is damaged, or is not an encrypted keystore, such as geth, cast or ethers writes."
    )
