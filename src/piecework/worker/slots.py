"""The worker's concurrency: which work holds a slot, and how many slots are free."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from piecework.worker.listing import Listing


class Slots:
    """The running tasks of all models, limited by each model's slots and the on-chain capacity."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self.watchers: list[Callable[[], None]] = []
        self.running: dict[str, asyncio.Task[None]] = {}
        self._capacity = 0
        self._group = group
        self._models: dict[str, int] = {}

    def free(self, listing: Listing) -> int:
        """Return how many more tasks of a model may start now."""
        model = listing.model
        if model.backend.paused:
            return 0
        used = list(self._models.values()).count(listing.model_id) + model.backend.abandoned
        return max(0, min(model.slots - used, self._capacity - len(self.running)))

    def start(self, key: str, model_id: int, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in a slot, even if none is free: a job that is already claimed must run."""
        self._models[key] = model_id
        self.running[key] = self._group.create_task(work)
        self.running[key].add_done_callback(lambda _: self._release(key))

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._notify()

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher()

    def _release(self, key: str) -> None:
        del self.running[key], self._models[key]
        self._notify()
