"""`piecework keys`: encrypted keystores. No command prints a key, or takes one as an argument."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from piecework.cli.options import Json
from piecework.cli.output import note, print_json, print_table, say
from piecework.cli.textfile import STDIN, read_text
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import checksummed

if TYPE_CHECKING:
    from piecework.keys.wallet import Wallet

_MAX_KEY_BYTES = 1_024

NewFile = Annotated[Path, Parameter(help="The keystore to write. It must not exist.")]

app = App(name="keys", help="Make, import and list encrypted keystores.")


@app.command
def new(file: NewFile, /, *, json: Json = False) -> None:
    """Make a key, write it to an encrypted keystore, and print its address."""
    from piecework.keys.wallet import Wallet

    _write(file, Wallet(secrets.token_bytes(32)), json)


@app.command(name="import")
def import_key(
    file: NewFile,
    /,
    *,
    source: Annotated[Path | None, Parameter(name="--from")] = None,
    json: Json = False,
) -> None:
    """Write a key that you have to an encrypted keystore, and print its address.

    The key, in hex, comes from a hidden prompt or from standard input.

    Parameters
    ----------
    source
        Take the key from this keystore instead.
    """
    from piecework.keys import keystore
    from piecework.keys.development import flaw_in_key
    from piecework.keys.wallet import Wallet

    keystore.require_new_file(file)
    if source is not None:
        wallet = keystore.open_keystore(source)
    elif keystore.has_terminal():
        wallet = Wallet(keystore.prompt_secret("The key, in hex: "))
    else:
        wallet = Wallet(read_text(STDIN, max_bytes=_MAX_KEY_BYTES))
    if flaw := flaw_in_key(wallet):
        note(f"warning: This is a development key: {flaw}. Any other chain will reject it.")
    _write(file, wallet, json)


@app.command
def address(file: Path | None = None, /, *, json: Json = False) -> None:
    """Open a keystore with its password, and print its key's address.

    Parameters
    ----------
    file
        The default is the key in PIECEWORK_KEY or PIECEWORK_KEYSTORE.
    """
    from piecework.keys.keystore import given_wallet, open_keystore

    wallet = given_wallet() if file is None else open_keystore(file)
    if wallet is None:
        raise InvalidInput("Name a keystore, or set PIECEWORK_KEYSTORE or PIECEWORK_KEY.")
    if json:
        print_json({"address": wallet.address})
    else:
        say(checksummed(wallet.address))


@app.command(name="list")
def list_keys(folder: Path = Path(), /, *, json: Json = False) -> None:
    """List a folder's keystores, with the address that each is labelled with. Needs no password."""
    from piecework.keys.keystore import NoWallet, read_keystore
    from piecework.keys.keystore_formats import label_of

    labels: dict[str, str | None] = {}
    for file in sorted(filter(Path.is_file, folder.expanduser().iterdir())):
        with suppress(NoWallet):
            labels[str(file)] = label_of(read_keystore(file))
    if json:
        print_json([{"address": label, "keystore": file} for file, label in labels.items()])
    elif labels:
        print_table((), [(checksummed(at) if at else "-", file) for file, at in labels.items()])
    else:
        note(f"There is no keystore in {folder}. `piecework keys new FILE` makes one.")


def _write(file: Path, wallet: "Wallet", json: bool) -> None:
    from piecework.keys.keystore import write_keystore

    write_keystore(file, wallet)
    note(f"Wrote {file}. Back it up, and its password: nothing recovers either.")
    if json:
        print_json({"address": wallet.address, "keystore": str(file)})
    else:
        say(checksummed(wallet.address))
