"""A job's result, typed by its shape."""

import base64
import struct
from dataclasses import dataclass, field
from typing import Any

from piecework.client.budget import cost_of
from piecework.protocol.payloads import JsonObject
from piecework.protocol.wire.jobs import Job


@dataclass(frozen=True)
class Result:
    job: Job = field(repr=False)
    body: JsonObject = field(repr=False)
    """The model's whole answer."""
    custom_id: str | None

    @property
    def job_id(self) -> str:
        return self.job.job_id

    @property
    def cost(self) -> int:
        """The charge and both fees, in atomic units."""
        return cost_of(self.job)


@dataclass(frozen=True)
class Embeddings(Result):
    vectors: list[list[float]] = field(repr=False)
    """One for each text, in the order that they were given."""


@dataclass(frozen=True)
class Chat(Result):
    text: str = field(repr=False)
    """Empty if the model only called tools: see `body`."""
    finish_reason: str | None
    """`length` means that the token ceiling cut the answer short."""


def result_of(job: Job, body: JsonObject, custom_id: str | None) -> Result:
    """A body of no known shape has been paid for all the same, and is a plain `Result`."""
    try:
        if body.get("object") == "list":
            rows = sorted(body["data"], key=lambda row: row.get("index", 0))
            return Embeddings(job, body, custom_id, [_vector(row["embedding"]) for row in rows])
        choice = body["choices"][0]
        text, finish_reason = choice["message"].get("content") or "", choice.get("finish_reason")
        if isinstance(text, str) and isinstance(finish_reason, str | None):
            return Chat(job, body, custom_id, text, finish_reason)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
        pass
    return Result(job, body, custom_id)


def _vector(embedding: Any) -> list[float]:
    if isinstance(embedding, str):
        packed = base64.b64decode(embedding, validate=True)
        return list(struct.unpack(f"<{len(packed) // 4}f", packed))
    return [float(number) for number in embedding]
