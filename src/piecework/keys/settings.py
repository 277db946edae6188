"""The settings that name a key."""

from pydantic import Field

from piecework.runtime.settings import Settings


class KeySettings(Settings):
    verbatim = True

    key: str = Field(default="", repr=False)
    """The wallet's private key, in hex."""
    keystore: str = Field(default="", repr=False)
    """The path of an encrypted keystore, in place of `PIECEWORK_KEY`."""
    keystore_password: str | None = Field(default=None, repr=False)
    """The keystore's password. With neither this nor a password file, a terminal prompts for it."""
    keystore_password_file: str = Field(default="", repr=False)
    """The path of a UTF-8 file with the password on its first line. It is also tried as geth and
    Foundry read it."""
    relayer_keys: str = Field(default="", repr=False)
    """More relayer keys for a node, in hex, separated by commas or white space. `PIECEWORK_KEY`
    may then be unset."""
    relayer_keystores: str = Field(default="", repr=False)
    """More relayer keystores for a node, separated by commas or new lines. They share the password
    setting, or a terminal prompts for each."""
