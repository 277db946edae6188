"""The worker's concurrency: one set of slots for each model, which jobs and calls share."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from piecework.worker.listing import Listing
from piecework.worker.models import ServedModel


class SlotQueue:
    """One model's slots. Each payer of calls takes its turn, and so do the jobs, as one."""

    def __init__(self, model: ServedModel) -> None:
        self.used = 0
        self._model = model
        self._waiters: dict[str | None, dict[asyncio.Future[None], None]] = {}

    def waiting(self, payer: str) -> int:
        return len(self._waiters.get(payer, ()))

    async def acquire(self, payer: str | None = None) -> None:
        if self._has_room() and not self._waiters:
            self.used += 1
            return
        turn = asyncio.get_running_loop().create_future()
        line = self._waiters.setdefault(payer, {})
        line[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            if turn in line:
                del line[turn]
                if not line:
                    del self._waiters[payer]
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self.used -= 1
        self.wake()

    def wake(self) -> None:
        while self._waiters and self._has_room():
            line = self._waiters.pop(payer := next(iter(self._waiters)))
            del line[turn := next(iter(line))]
            if line:
                self._waiters[payer] = line
            if not turn.cancelled():
                self.used += 1
                turn.set_result(None)

    def _has_room(self) -> bool:
        return self.used + self._model.backend.abandoned < self._model.slots


class Slots:
    """The running jobs of all models, limited by each model's slots and the on-chain capacity."""

    def __init__(self, group: asyncio.TaskGroup, listings: Sequence[Listing]) -> None:
        self.watchers: list[Callable[[], None]] = []
        self.running: dict[str, asyncio.Task[None]] = {}
        self.queues = {listing.model_id: SlotQueue(listing.model) for listing in listings}
        self._capacity = 0
        self._group = group
        self._models: dict[str, int] = {}
        for listing in listings:
            listing.model.backend.on_change = self._notify

    def free(self, listing: Listing) -> int:
        """Return how many more jobs of a model may start now. They take turns with calls."""
        model = listing.model
        if model.backend.paused:
            return 0
        used = list(self._models.values()).count(listing.model_id) + model.backend.abandoned
        return max(0, min(model.slots - used, self._capacity - len(self.running)))

    def start(self, key: str, model_id: int, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` once it has a slot."""

        async def in_turn() -> None:
            await queue.acquire()
            try:
                await work
            finally:
                queue.release()

        queue = self.queues[model_id]
        self._track(key, model_id, in_turn()).add_done_callback(lambda _: work.close())

    def resume(self, key: str, model_id: int, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in a slot, even if none is free: a job that is already claimed must run."""
        task = self._track(key, model_id, work)
        if queue := self.queues.get(model_id):
            queue.used += 1
            task.add_done_callback(lambda _: queue.release())

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._notify()

    def _track(
        self, key: str, model_id: int, work: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        self._models[key] = model_id
        task = self.running[key] = self._group.create_task(work)
        task.add_done_callback(lambda _: self._release(key))
        return task

    def _notify(self) -> None:
        for queue in self.queues.values():
            queue.wake()
        for watcher in self.watchers:
            watcher()

    def _release(self, key: str) -> None:
        del self.running[key], self._models[key]
        self._notify()
