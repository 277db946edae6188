"""Caches the contract reads that jobs wait on. Each is made once, however many share it."""

from itertools import chain, islice

from piecework.automation.reads import MAX_READS, LensReader, ReadQuery, ReadResult
from piecework.chain.tx.next_block import NextBlock

# A read whose gas moves by less than this has not become a different kind of read.
_GAS_NOISE = 200_000
_LENS_GAS = 100_000


class SharedReadCache:
    def __init__(self, interpreter: str) -> None:
        self.results: dict[ReadQuery, bytes | None] = {}
        self._interpreter = interpreter
        self._gas: dict[ReadQuery, int] = {}
        self._watchers: dict[ReadQuery, set[int]] = {}
        self._watched: dict[int, tuple[ReadQuery, ...]] = {}
        # Dictionaries for their order. The second holds what costly jobs asked for.
        self._unread: tuple[dict[ReadQuery, None], dict[ReadQuery, None]] = ({}, {})

    @property
    def has_unread(self) -> bool:
        return any(self._unread)

    def gas_of(self, queries: set[ReadQuery]) -> int:
        """Return roughly the gas that these reads use, beyond the overhead of any read."""
        return sum(max(0, self._gas.get(query, 0) - _LENS_GAS) for query in queries)

    def watch(self, job_id: int, queries: set[ReadQuery], *, costly: bool = False) -> None:
        """Replace what a job depends on. What nobody depends on is no longer read."""
        before = self._watched.pop(job_id, ())
        if queries:
            self._watched[job_id] = tuple(queries)
        for query in queries:
            self._watchers.setdefault(query, set()).add(job_id)
            if query not in self.results:
                self._unread[costly][query] = None
        for query in set(before) - queries:
            self._watchers[query].discard(job_id)
            if not self._watchers[query]:
                for table in (self._watchers, self.results, self._gas, *self._unread):
                    table.pop(query, None)

    async def refresh(self, block: NextBlock) -> set[int]:
        """Make every read again. Returns the jobs that are affected."""
        return self._take(await LensReader(block, self._interpreter).read(list(self.results)))

    async def read_new(self, block: NextBlock) -> set[int]:
        """Make one request's worth of new reads, so that a backlog holds up no block's work."""
        plain, costly = self._unread
        queries = chain(islice(plain, MAX_READS), islice(costly, 0 if plain else MAX_READS))
        return self._take(await LensReader(block, self._interpreter).read_some(list(queries)))

    def _take(self, results: dict[ReadQuery, ReadResult]) -> set[int]:
        affected: set[int] = set()
        for query, (data, gas) in results.items():
            for queue in self._unread:
                queue.pop(query, None)
            if (
                query not in self.results
                or data != self.results[query]
                or abs(gas - self._gas[query]) > _GAS_NOISE
            ):
                self.results[query], self._gas[query] = data, gas
                affected |= self._watchers[query]
        return affected
