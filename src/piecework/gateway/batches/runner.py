"""Runs each stored batch to its end, through restarts.

The client's batch keeps a state file that lets no line be paid for twice, so resuming a batch is
running it again.
"""

import asyncio
import json
import logging
import sqlite3
from contextlib import ExitStack
from pathlib import Path

from piecework.client.asynchronous import AsyncClient
from piecework.client.batch.reports import BatchPlan, BatchSummary
from piecework.client.errors import InsufficientFunds, SpendingLimit
from piecework.client.payment import PaymentMethod
from piecework.gateway.batches.store import BatchFile, BatchStore, Ending, StoredBatch, now
from piecework.gateway.errors import GatewayError, to_gateway_error
from piecework.gateway.spending_limit import RollingLimit
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.runtime.files import sync
from piecework.runtime.retry import Backoff
from piecework.runtime.tasks import cancel_all

log = logging.getLogger("piecework.gateway")

BACKOFF = Backoff(1, 60)
SWEEP_SECS = 3_600


class GatewayBatchRunner:
    def __init__(
        self, client: AsyncClient, payment: PaymentMethod, store: BatchStore, limit: RollingLimit
    ) -> None:
        self._client = client
        self._payment = payment
        self._store = store
        self._limit = limit
        self._tasks: set[asyncio.Task[None]] = set()
        self._ordering: dict[str, asyncio.Task[Ending]] = {}

    def resume(self) -> None:
        self._tasks.add(asyncio.create_task(self._sweep()))
        for batch in self._store.batches.values():
            if not batch.ended_at:
                self.start(batch)

    def start(self, batch: StoredBatch) -> None:
        task = asyncio.create_task(self._see_through(batch))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel(self, batch: StoredBatch) -> None:
        if batch.status in ("cancelling", "cancelled"):
            return
        if batch.ended_at:
            raise GatewayError(409, "batch_ended", f"The batch has ended, as {batch.status}.")
        batch.reach("cancelling")
        self._store.save(batch)
        if ordering := self._ordering.get(batch.id):
            ordering.cancel()

    async def close(self) -> None:
        """Stop the runs, which cancel their open jobs. The next start resumes them."""
        await cancel_all(self._tasks)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECS)
            self._store.sweep()

    async def _see_through(self, batch: StoredBatch) -> None:
        for delay in BACKOFF.delays():
            try:
                ending = await self._order(batch)
                if ending != "completed" and "in_progress" in batch.reached_at:
                    # Lines that were under way may have been paid for.
                    await self._run(batch, new_lines=False)
                await self._end(batch, ending)
                return
            except (PieceworkError, OSError, sqlite3.Error) as error:
                log.warning("Batch %s cannot end yet: %s", batch.id, error)
            except Exception:
                log.exception("Batch %s met a bug.", batch.id)
            await asyncio.sleep(delay)

    async def _order(self, batch: StoredBatch) -> Ending:
        """Run the lines until all have ended, or the batch fails, expires or is cancelled."""
        if batch.status == "cancelling":
            return "cancelled"
        if batch.errors:
            return "failed"
        if (left := batch.expires_at - now()) <= 0:
            return "expired"
        task = self._ordering[batch.id] = asyncio.create_task(self._run_until_done(batch))
        try:
            has_ended, _ = await asyncio.wait([task], timeout=left)
        finally:
            del self._ordering[batch.id]
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            return "cancelled" if has_ended else "expired"
        return task.result()

    async def _run_until_done(self, batch: StoredBatch) -> Ending:
        delays = BACKOFF.delays()
        while True:
            try:
                summary = await self._run(batch, new_lines=True)
            except (InvalidInput, SpendingLimit, InsufficientFunds) as error:
                path = self._store.path_of(batch.input_file_id)
                message = str(error).replace(str(path), batch.input_file_id)
                batch.errors = [{"code": to_gateway_error(error).code, "message": message}]
                return "failed"
            except PieceworkError as error:
                log.warning("Batch %s will go on later: %s", batch.id, error)
            else:
                if not summary.unfinished:
                    return "completed"
                log.info("Batch %s has %d lines to try again.", batch.id, summary.unfinished)
            await asyncio.sleep(next(delays))

    async def _run(self, batch: StoredBatch, *, new_lines: bool) -> BatchSummary:
        earlier_cost = batch.cost

        def on_plan(plan: BatchPlan) -> None:
            if new_lines:
                reserved = batch.cost + plan.highest_cost
                if (more := reserved - max(batch.reserved, batch.cost)) > 0:
                    self._limit.check(more, "batch")
                batch.reserved = max(batch.reserved, reserved)
                batch.reach("in_progress")
            batch.request_counts = _counts(plan.lines, plan.completed, plan.failed)
            self._store.save(batch)

        def on_progress(summary: BatchSummary) -> None:
            # Saved only after the run, since lines that a crash loses are counted again.
            batch.cost = earlier_cost + summary.cost
            batch.request_counts = _counts(summary.lines, summary.completed, summary.failed)

        self._store.path_of(batch.id).mkdir(exist_ok=True)
        try:
            return await self._client.run_batch(
                self._store.path_of(batch.input_file_id),
                self._output_of(batch),
                payment=self._payment,
                new_lines=new_lines,
                open_file=self._store.cipher.open,
                on_plan=on_plan,
                on_progress=on_progress,
            )
        finally:
            self._store.save(batch)

    async def _end(self, batch: StoredBatch, ending: Ending) -> None:
        ended, files = batch.model_copy(deep=True), []
        if self._output_of(batch).exists():
            files = await asyncio.to_thread(self._publish, ended, ending)
        ended.reach(ending)
        ended.ended_at = now()
        self._store.save(*files, ended)
        log.info("Batch %s: %s, for %s.", batch.id, ending, self._limit.tokens(ended.cost))

    def _publish(self, batch: StoredBatch, ending: Ending) -> list[BatchFile]:
        """Split the run's output into OpenAI's two files, and note them in `batch`."""
        files = {
            name: BatchFile(
                filename=f"{batch.id}_{name}.jsonl",
                purpose="batch_output",
                expires_at=now() + batch.output_secs,
            )
            for name in ("output", "error")
        }
        paths = {name: self._store.path_of(file.id) for name, file in files.items()}
        counts, cost = dict.fromkeys(files, 0), 0
        opened = self._store.cipher.open
        with opened(self._output_of(batch), "rb") as rows, ExitStack() as stack:
            outputs = {name: stack.enter_context(opened(at, "wb")) for name, at in paths.items()}
            for line in rows:
                row = json.loads(line)
                name = "error" if row["error"] else "output"
                if row["error"] and row["error"]["code"] == "batch_cancelled":
                    row["error"]["message"] = "It was not run. Nothing was paid."
                    row["error"]["code"] = f"batch_{ending}"
                    line = json.dumps(row).encode() + b"\n"
                files[name].bytes += outputs[name].write(line)
                counts[name] += 1
                cost += row.get("cost", 0)
        for name, path in paths.items():
            if counts[name]:
                sync(path)
            else:
                path.unlink()
        # The rows lack what failovers cost, and the running sum lacks a run that crashed.
        batch.cost = max(batch.cost, cost)
        batch.request_counts = _counts(sum(counts.values()), counts["output"], counts["error"])
        batch.output_file_id = files["output"].id if counts["output"] else None
        batch.error_file_id = files["error"].id if counts["error"] else None
        return [file for name, file in files.items() if counts[name]]

    def _output_of(self, batch: StoredBatch) -> Path:
        return self._store.path_of(batch.id) / "output.jsonl"


def _counts(total: int, completed: int, failed: int) -> dict[str, int]:
    return {"total": total, "completed": completed, "failed": failed}
