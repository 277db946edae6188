"""The reads that jobs are waiting on. Each is made once, however many jobs share it."""

from itertools import chain, islice

from piecework.automation.reads import MAX_READS, Question, Reader, ReadResult
from piecework.chain.tx.next_block import NextBlock

# A read whose gas moves by less than this has not become a different kind of read.
_GAS_NOISE = 200_000
_LENS_GAS = 100_000


class ReadCache:
    def __init__(self, interpreter: str) -> None:
        self.answers: dict[Question, bytes | None] = {}
        self._interpreter = interpreter
        self._gas: dict[Question, int] = {}
        self._watchers: dict[Question, set[int]] = {}
        self._watched: dict[int, tuple[Question, ...]] = {}
        # Dictionaries for their order. The second holds what costly jobs asked for.
        self._unanswered: tuple[dict[Question, None], dict[Question, None]] = ({}, {})

    @property
    def has_unanswered(self) -> bool:
        return any(self._unanswered)

    def gas_of(self, questions: set[Question]) -> int:
        """Roughly what those reads use, beyond what it takes to make any read."""
        return sum(max(0, self._gas.get(question, 0) - _LENS_GAS) for question in questions)

    def watch(self, job_id: int, questions: set[Question], *, costly: bool = False) -> None:
        """Replace what a job depends on. What nobody depends on is no longer read."""
        before = self._watched.pop(job_id, ())
        if questions:
            self._watched[job_id] = tuple(questions)
        for question in questions:
            self._watchers.setdefault(question, set()).add(job_id)
            if question not in self.answers:
                self._unanswered[costly][question] = None
        for question in set(before) - questions:
            self._watchers[question].discard(job_id)
            if not self._watchers[question]:
                for table in (self._watchers, self.answers, self._gas, *self._unanswered):
                    table.pop(question, None)

    async def refresh(self, block: NextBlock) -> set[int]:
        """Make every read again. Returns the jobs that are affected."""
        return self._take(await Reader(block, self._interpreter).read(list(self.answers)))

    async def answer_some(self, block: NextBlock) -> set[int]:
        """One request's worth of new reads, so that no queue of them holds up a block's work."""
        plain, costly = self._unanswered
        questions = chain(islice(plain, MAX_READS), islice(costly, 0 if plain else MAX_READS))
        return self._take(await Reader(block, self._interpreter).read_some(list(questions)))

    def _take(self, answers: dict[Question, ReadResult]) -> set[int]:
        affected: set[int] = set()
        for question, (data, gas) in answers.items():
            for queue in self._unanswered:
                queue.pop(question, None)
            if (
                question not in self.answers
                or data != self.answers[question]
                or abs(gas - self._gas[question]) > _GAS_NOISE
            ):
                self.answers[question], self._gas[question] = data, gas
                affected |= self._watchers[question]
        return affected
