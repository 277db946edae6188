"""The accounts of `piecework dev`, whose keys it keeps unencrypted in its deployment file."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import platformdirs

DEVELOPMENT_CHAIN_ID = 31337
FILE_NAME = "deployment.json"


class _Account(Protocol):
    address: str
    key: str


class ChainAccounts(Protocol):
    """A chain and its development accounts, by role. A `Deployment` is one."""

    chain_id: int

    @property
    def accounts(self) -> Mapping[str, _Account]: ...


def default_dev_dir() -> Path:
    return platformdirs.user_data_path("piecework", appauthor=False) / "dev"


def file_at(place: Path | str) -> Path:
    """Return the path of a deployment that is named by its file or by its folder."""
    path = Path(place).expanduser()
    return path / FILE_NAME if path.is_dir() else path


def development_addresses(deployment: ChainAccounts | None) -> set[str]:
    """Return the accounts of `deployment`, and of any deployment file in the usual places."""
    found = {each.address for each in deployment.accounts.values()} if deployment else set()
    places = (str(default_dev_dir()), FILE_NAME, os.environ.get("PIECEWORK_DEPLOYMENT"))
    for place in filter(None, places):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            accounts = json.loads(file_at(place).read_bytes())["accounts"]
            found |= {each["address"].lower() for each in accounts.values()}
    return found
