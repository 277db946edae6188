"""The SDK's client. `Client` runs this same class on a background event loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from piecework.client.batch import commands as batches
from piecework.client.batch.context import BatchContext
from piecework.client.batch.reports import BatchCancellation, BatchPlan, BatchSummary
from piecework.client.errors import ResultRejected
from piecework.client.jobs.client import JobClient
from piecework.client.results import Chat, Embeddings, Result
from piecework.client.settings import (
    JobOptions,
)

R = TypeVar("R", bound=Result)

DEFAULT_EMBEDDER = "all-MiniLM-L6-v2"


class AsyncClient(JobClient):
    """Orders compute jobs with one wallet. Concurrent calls share requests and transactions.

    Amounts that you give are whole tokens, as strings. Amounts that you get are atomic integers.
    """

    async def embed(
        self,
        texts: str | Sequence[str],
        model: str = DEFAULT_EMBEDDER,
        *,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Embeddings:
        """Return a vector for each text, from one job."""
        batch = [texts] if isinstance(texts, str) else list(texts)
        options.setdefault("units_out", 0)
        result = _shaped(await self.run(model, batch, timeout=timeout, **options), Embeddings)
        if len(result.vectors) != len(batch):
            counts = f"{len(result.vectors)} vectors for {len(batch)} texts"
            raise ResultRejected(result.job_id, f"Job {result.job_id} gave {counts}.")
        return result

    async def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        model: str,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Chat:
        """Return one chat completion. `parameters` are OpenAI's, such as `max_tokens`."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}] if messages else []
        request = {**(parameters or {}), "messages": list(messages)}
        return _shaped(await self.run(model, request, timeout=timeout, **options), Chat)

    async def plan_batch(
        self,
        file: batches.FileName,
        output: batches.FileName | None = None,
        *,
        retry_failed: bool = False,
        premium: int = 0,
    ) -> BatchPlan:
        """Return a batch file's bad lines and highest cost. With `output`, of what is left."""
        return await batches.plan(await self._batch_context(), file, output, retry_failed, premium)

    async def run_batch(
        self,
        file: batches.FileName,
        output: batches.FileName,
        *,
        retry_failed: bool = False,
        premium: int = 0,
        on_plan: Callable[[BatchPlan], None] = lambda plan: None,
        on_progress: Callable[[BatchSummary], None] = lambda summary: None,
    ) -> BatchSummary:
        """Run OpenAI's batch JSONL, or resume it. Cancelling the call cancels its open jobs."""
        context = await self._batch_context()
        return await batches.run(context, file, output, retry_failed, premium, on_plan, on_progress)

    async def cancel_batch(self, output: batches.FileName) -> BatchCancellation:
        """Cancel the open jobs of a run that was killed."""
        return await batches.cancel(await self._batch_context(), output)

    async def _batch_context(self) -> BatchContext:
        limiter = await self._connected()
        return BatchContext(self, self._config, self._node, self._market, limiter, self._containers)


def _shaped(result: Result, shape: type[R]) -> R:
    if not isinstance(result, shape):
        raise ResultRejected(
            result.job_id,
            f"Job {result.job_id} did not give a result of the kind {shape.__name__}. Check the "
            "model. `result()` still returns the response as it is.",
        )
    return result
