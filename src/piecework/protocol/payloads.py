"""The sealed payloads: the task envelope, the result, and the reason for a hand-back.

No error raised here quotes what it was reading.
"""

import base64
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nacl.public import PrivateKey

from piecework.protocol.bounded_json import (
    REQUEST_LIMITS,
    RESULT_LIMITS,
    TASK_LIMITS,
    BadJson,
    JsonLimits,
    TooManyValues,
    check_limits,
    parse_json,
)
from piecework.protocol.container import SealError, seal, unseal
from piecework.protocol.errors import InvalidInput, PieceworkError

ENVELOPE_VERSION = "vorq-env-v1"
RESULT_VERSION = "vorq-sealed-v1"
DEFAULT_UNITS_OUT = 4096
TOKEN_CEILINGS = ("max_output_tokens", "max_tokens", "max_completion_tokens")
# The fields of OpenAI's requests that take integers.
INTEGER_FIELDS = (*TOKEN_CEILINGS, "dimensions", "seed", "top_logprobs")
MAX_FAIL_DETAIL = 2048

JsonObject = dict[str, Any]


class BadEnvelope(PieceworkError):
    """A decrypted task is malformed, or is not this job's."""


class BadResult(PieceworkError):
    """A result is not sealed to this wallet, or not stamped for this job."""


@dataclass(frozen=True)
class Task:
    """The plaintext of a container: a job's input, and the key to seal its result to."""

    owner: str
    result_key: bytes
    input: Any = field(repr=False)
    custom_id: str | None = field(default=None, repr=False)

    def encode(self) -> bytes:
        envelope = {
            "v": ENVELOPE_VERSION,
            "owner": self.owner,
            "result_key": self.result_key.hex(),
            "input": self.input,
        }
        if self.custom_id is not None:
            envelope["custom_id"] = self.custom_id
        return compact_json(envelope)

    @classmethod
    def decode(cls, plaintext: bytes, owner: str) -> "Task":
        """Parse the task of a job that `owner` posted. Raises `BadEnvelope` or `TooManyValues`."""
        envelope = _json_object(plaintext, TASK_LIMITS)
        if envelope is None or envelope.get("v") != ENVELOPE_VERSION:
            raise BadEnvelope(f"The task is not a {ENVELOPE_VERSION} envelope.")
        if str(envelope.get("owner")).lower() != owner:
            raise BadEnvelope("The task names another owner than the job does.")
        if envelope.get("input") is None:
            raise BadEnvelope("The task has no input.")
        key, custom_id = envelope.get("result_key"), envelope.get("custom_id")
        if not (isinstance(key, str) and re.fullmatch("[0-9a-fA-F]{64}", key)):
            raise BadEnvelope("The task's result_key is not 64 hex digits.")
        if not isinstance(custom_id, str | None):
            raise BadEnvelope("The task's custom_id is not a string.")
        return cls(owner, bytes.fromhex(key), envelope["input"], custom_id)


def compact_json(value: Any) -> bytes:
    try:
        return json.dumps(
            value, separators=(",", ":"), ensure_ascii=False, allow_nan=False
        ).encode()
    except UnicodeEncodeError:
        raise InvalidInput(
            "A text is not valid Unicode, so it cannot be written as JSON: it has half of a "
            "surrogate pair, or a byte that was not decoded."
        ) from None
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput(
            "The value cannot be written as JSON. Use only dicts, lists, Unicode text, finite "
            "numbers, booleans and None, without cycles."
        ) from None


def with_integers(request: JsonObject, names: Iterable[str] = INTEGER_FIELDS) -> JsonObject:
    """Return `request` with 50 for 50.0 in these fields. pandas writes a column with gaps so."""
    return request | {
        name: int(value)
        for name in names
        if isinstance(value := request.get(name), float)
        and value.is_integer()
        and abs(value) < 2**53
    }


def units_in_of(model_input: Any) -> int:
    """Return the input units that a text or embedding order declares: one for four characters."""
    return max(1, len(compact_json(model_input).decode()) // 4)


def units_out_of(model_input: Any) -> int:
    """Return the output units of a text order: the request's own token ceiling, if it has one."""
    if isinstance(model_input, dict):
        for name in TOKEN_CEILINGS:
            ceiling = model_input.get(name)
            if ceiling is None:
                continue
            if type(ceiling) is not int or not 0 < ceiling < 2**32:
                raise InvalidInput(f"{name} must be a whole number from 1 to {2**32 - 1}.")
            return ceiling
    return DEFAULT_UNITS_OUT


def seal_result(body: JsonObject, job_id: str, task: Task) -> bytes:
    """Return `body` as it is stored: stamped with its job and sealed to the task's result key.

    Raises `TooManyValues` for a result that its client would not read.
    """
    stamp = {"job_id": job_id} | ({} if task.custom_id is None else {"custom_id": task.custom_id})
    plaintext = compact_json(body | {"vorq": stamp})
    check_limits(plaintext, RESULT_LIMITS)
    sealed = seal(task.result_key, plaintext)
    return compact_json({"enc": RESULT_VERSION, "ciphertext": base64.b64encode(sealed).decode()})


def open_result(stored: bytes, job_id: str, key: PrivateKey) -> tuple[JsonObject, str | None]:
    """Return the result's body without its stamp, and the task's `custom_id`."""
    try:
        wrapper = _json_object(stored, REQUEST_LIMITS)
        if wrapper is None or wrapper.get("enc") != RESULT_VERSION:
            raise BadResult(f"The result of job {job_id} is not sealed.")
        plaintext = unseal(key, base64.b64decode(str(wrapper.get("ciphertext"))))
        body = _json_object(plaintext, RESULT_LIMITS)
    except TooManyValues as error:
        raise BadResult(f"The result of job {job_id} {error.cause}.") from None
    except (SealError, ValueError):
        raise BadResult(f"The result of job {job_id} does not open with this wallet.") from None
    stamp = None if body is None else body.pop("vorq", None)
    if body is None or not isinstance(stamp, dict) or str(stamp.get("job_id")).lower() != job_id:
        raise BadResult(f"The result is not stamped for job {job_id}.")
    custom_id = stamp.get("custom_id")
    return body, custom_id if isinstance(custom_id, str) else None


def seal_fail_detail(message: str, job_id: str, result_key: bytes) -> bytes:
    """Seal the reason for a hand-back to the client, since a backend may quote the input."""
    return seal(result_key, (job_id + message).encode(errors="replace")[:MAX_FAIL_DETAIL])


def open_fail_detail(sealed: bytes, job_id: str, key: PrivateKey) -> str:
    text = unseal(key, sealed).decode(errors="replace")
    if not text.startswith(job_id):
        raise BadResult(f"The reason is not stamped for job {job_id}.")
    return text.removeprefix(job_id)


def _json_object(data: bytes, limits: JsonLimits) -> JsonObject | None:
    try:
        value = parse_json(data, limits)
    except TooManyValues:
        raise
    except BadJson:
        return None
    return value if isinstance(value, dict) else None
