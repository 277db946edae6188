"""Keeps a failure in one request from stopping the worker or leaking the input."""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from piecework.worker.backends.base import Refusal

log = logging.getLogger("piecework.worker")


@asynccontextmanager
async def isolated(job_id: str) -> AsyncIterator[None]:
    """Turn any exception into a `Refusal`, including `SystemExit` and native panics."""
    try:
        yield
    except (Refusal, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        running = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and running and running.cancelling():
            raise
        # Its text may quote the task or the provider's secrets, so neither side is shown it.
        kind = type(error).__name__
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = " < ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
        fields = {"job_id": job_id, "error": kind, "where": where}
        log.error("Job %(job_id)s raised %(error)s at %(where)s.", fields)
        raise Refusal("backend_error", f"The provider's backend raised {kind}.") from None
