"""A model that the worker serves: its backend, its prices and its limits."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from piecework.protocol.errors import InvalidInput
from piecework.protocol.jobs import FAIL_GRACE
from piecework.protocol.money import AMOUNT_PATTERN
from piecework.runtime.settings import variable_of
from piecework.worker.backends.base import Backend
from piecework.worker.backends.embedder import Embedder
from piecework.worker.backends.minilm import EMBEDDER_NAME
from piecework.worker.backends.server import DEFAULT_MAX_WAIT, DEFAULT_RETRIES, Kind, ServerBackend

# The time that is kept for a settle or a hand-back to reach the chain.
RELAY_MARGIN = 60
DEFAULT_TIMEOUT = FAIL_GRACE - RELAY_MARGIN
DEFAULT_SLOTS = 8
KEY_VARIABLE = variable_of("backend_key")
MAX_SLOTS = 1000  # one page of offers


@dataclass(frozen=True)
class ServedModel:
    name: str
    """The name under which curation registered it."""
    backend: Backend
    rate_in: str
    """Whole tokens for a million input units, such as "0.02"."""
    rate_out: str = "0"
    slots: int = DEFAULT_SLOTS
    """How many of its jobs run at once."""
    timeout: float = DEFAULT_TIMEOUT
    """Seconds until a job is handed back. Above the default, doing so may cost reputation."""
    max_task_bytes: int = 32 * 2**20

    def __post_init__(self) -> None:
        rates = (self.rate_in, self.rate_out)
        if not all(isinstance(rate, str) and re.fullmatch(AMOUNT_PATTERN, rate) for rate in rates):
            raise InvalidInput('A rate is whole tokens for a million units, as text like "0.02".')
        if not any(rate.strip("0.") for rate in rates):
            raise InvalidInput(f"{self.name} needs a rate above 0: two zeros withdraw an ask.")
        if not 1 <= self.slots <= MAX_SLOTS:
            raise InvalidInput(f"{self.name} needs from 1 to {MAX_SLOTS:,} slots.")
        if not self.timeout > 0:
            raise InvalidInput(f"{self.name} needs a timeout above 0 seconds.")


def embedder_model(
    folder: Path | None = None,
    *,
    rate_in: str = "0.02",
    slots: int = 64,
    timeout: float = DEFAULT_TIMEOUT,
) -> ServedModel:
    """Return the built-in embedder. Its slots fill a whole batch, which makes gas cheap."""
    backend = Embedder(folder)
    return ServedModel(EMBEDDER_NAME, backend, rate_in, "0", slots, timeout, 4 * 2**20)


def server_model(
    url: str,
    name: str,
    *,
    kind: Kind = "chat",
    backend_model: str | None = None,
    rate_in: str = "0.1",
    rate_out: str | None = None,
    slots: int = DEFAULT_SLOTS,
    timeout: float = DEFAULT_TIMEOUT,
    retries: int = DEFAULT_RETRIES,
    api_key_env: str | None = KEY_VARIABLE,
) -> ServedModel:
    """Return a model on an OpenAI-compatible server, which calls it `backend_model` or `name`.

    Its API key comes from the variable `api_key_env`. Only the default one may be unset.
    """
    api_key = os.environ.get(api_key_env, "").strip() if api_key_env else ""
    if not api_key and api_key_env not in (None, KEY_VARIABLE):
        raise InvalidInput(f"The environment variable {api_key_env} is not set. Export the key.")
    max_wait = max(DEFAULT_MAX_WAIT, timeout / 4)
    backend = ServerBackend(url, backend_model or name, kind, api_key, retries, max_wait)
    if rate_out is None:
        rate_out = "0.4" if kind == "chat" else "0"
    return ServedModel(name, backend, rate_in, rate_out, slots, timeout)
