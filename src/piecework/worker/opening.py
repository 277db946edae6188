"""Opens the models' backends together, and lets the worker start without a server that is slow."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from piecework.runtime.tasks import cancel_all
from piecework.worker.models import ServedModel

# A server that is up passes its trial by then.
WAIT_SECS = 5

Openings = dict[str, asyncio.Task[None]]
"""By model, the `open` of each backend that is not open: still running, or failed."""


async def open_backends(models: Sequence[ServedModel], resources: AsyncExitStack) -> Openings:
    """Open the backends, and return those that are not open. `resources` closes them."""

    async def open_one(model: ServedModel) -> None:
        await model.backend.open()
        opened.push_async_callback(model.backend.close)

    opened = await resources.enter_async_context(AsyncExitStack())
    tasks = {model.name: asyncio.create_task(open_one(model)) for model in models}
    resources.push_async_callback(cancel_all, tasks.values())
    await asyncio.wait(tasks.values(), timeout=WAIT_SECS, return_when=asyncio.FIRST_EXCEPTION)
    for model in models:
        if not model.backend.paused:
            await tasks[model.name]
    return {name: task for name, task in tasks.items() if not task.done() or task.exception()}
