"""A job's result, typed by its shape."""

import struct
from dataclasses import dataclass, field

from piecework.client.spending_limit import cost_of
from piecework.protocol.openai.results import vector_of
from piecework.protocol.payloads import JsonObject
from piecework.protocol.wire.jobs import Job


@dataclass(frozen=True)
class Result:
    job: Job = field(repr=False)
    body: JsonObject = field(repr=False)
    """The model's whole response."""
    custom_id: str | None

    @property
    def job_id(self) -> str:
        return self.job.job_id

    @property
    def cost(self) -> int:
        """The charge and both fees, in atomic units."""
        return cost_of(self.job)

    @property
    def reported_tok(self) -> int | None:
        """The output units by the result's own count, or None if it gives none."""
        usage = self.body.get("usage")
        counts = usage if isinstance(usage, dict) else {}
        count = counts.get("completion_tokens", counts.get("output_tokens", self.body.get("units")))
        return count if type(count) is int and count >= 0 else None

    @property
    def miscount(self) -> str | None:
        """A warning if the job was billed for another count than its result reports.

        A chat or an embedding that counts no output should be billed for none. Of any other
        result without a count, nothing can be said.
        """
        job, reported = self.job, self.reported_tok
        if reported is None and not isinstance(self, Chat | Embeddings):
            return None
        billed = min(job.completion_tok, job.units_out)
        if billed == min(reported or 0, job.units_out):
            return None
        return (
            f"Provider {job.provider_id} billed job {job.job_id} for {billed:,} output tokens, and "
            f"its result counts {'none' if reported is None else f'{reported:,}'}."
        )


@dataclass(frozen=True)
class Embeddings(Result):
    vectors: list[list[float]] = field(repr=False)
    """One for each text, in the order that they were given."""


@dataclass(frozen=True)
class Chat(Result):
    text: str = field(repr=False)
    """Empty if the model only called tools: see `body`."""
    finish_reason: str | None
    """`length` means that the token ceiling cut the response short."""


def result_of(job: Job, body: JsonObject, custom_id: str | None) -> Result:
    """Return the result, typed by its shape. An unknown shape is a plain `Result`."""
    try:
        if body.get("object") == "list":
            rows = sorted(body["data"], key=lambda row: row.get("index", 0))
            return Embeddings(job, body, custom_id, [vector_of(row["embedding"]) for row in rows])
        choice = body["choices"][0]
        text, finish_reason = choice["message"].get("content") or "", choice.get("finish_reason")
        if isinstance(text, str) and isinstance(finish_reason, str | None):
            return Chat(job, body, custom_id, text, finish_reason)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
        pass
    return Result(job, body, custom_id)
