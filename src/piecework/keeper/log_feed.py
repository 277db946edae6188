"""Keeps a queue of logs for each automation with an `event`, through restarts and reorgs.

Nothing is saved. A new queue is filled from the chain, back to its job's creation or to the oldest
block that can be proved.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from piecework.automation.reads import ReadQuery
from piecework.automation.recent_logs import FoundLog, final_block
from piecework.automation.state import AutomationState
from piecework.automation.verdicts import Action, BlockTime, Verdict
from piecework.chain.errors import ChainError
from piecework.chain.proofs.logs import LogPosition
from piecework.chain.proofs.window import HISTORY_WINDOW, proof_window
from piecework.chain.registries.event_trigger import EventTrigger
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.retries import retry_delay
from piecework.chain.tx.policy import Policy
from piecework.conditions import Definition, EventFilter
from piecework.keeper.dropped_logs import place_of
from piecework.keeper.live_jobs import LiveJobs
from piecework.keeper.log_queue import LogQueue, QueuedLog
from piecework.keeper.log_reader import MANY_LOGS, EventKind, EventLogReader, kind_of
from piecework.protocol.ids import ZERO_ADDRESS, from_hex, to_hex

log = logging.getLogger(__name__)

MOST_FOR_A_JOB, MOST_IN_ALL = 1_024, 65_536
# A round does so much, and then what was found is sent.
_REQUESTS_IN_A_ROUND = 8
_SIFTING_SECS = 0.1
_SIFTED_IN_A_TURN = 32
# A node that lags leaves out its missing blocks' logs, with no error. So each block is read once
# more, after one to two such periods.
REREAD_SECS = 30.0
# Of the blocks from before a queue began, so many are read once more too.
_REREAD_BLOCKS = 128


class LogFeed:
    def __init__(
        self,
        rpc: Rpc,
        trigger: EventTrigger | None,
        jobs: LiveJobs,
        keeper: str,
        policy: Policy,
        development: bool,
    ) -> None:
        self.queues: dict[int, LogQueue] = {}
        self.failures = 0
        self._rpc, self._trigger, self._jobs, self._keeper = rpc, trigger, jobs, keeper
        self._policy, self._development = policy, development
        self._reader = EventLogReader(rpc)
        self._retry_at = 0.0
        self._room = MOST_FOR_A_JOB
        self._window: int | None = None
        self._head = self._read_upto = self._final = self._final_at = -1
        # The last range and its logs. It is read twice, as an endpoint's logs may lag its head.
        self._read_from = 0
        self._seen: set[tuple[str, int]] = set()
        self._touched: set[int] = set()
        self._reread_upto = self._reread_until = self._reread_next = -1
        self._period_ends_at = 0.0

    @property
    def has_more(self) -> bool:
        is_behind = self._read_upto < self._head or any(
            queue.unread_upto is not None for queue in self.queues.values()
        )
        return (is_behind and not self.failures) or any(q.unsifted for q in self.queues.values())

    def decide(
        self,
        job: AutomationState,
        definition: Definition,
        judge: Callable[..., Verdict],
        gas_of: Callable[[set[ReadQuery]], int],
        now: int,
    ) -> tuple[Verdict, QueuedLog | None]:
        """Return a job's verdict, and the log that it is about. Its logs are read from then on."""
        verdict, event = judge(), definition.event
        is_barred = definition.keepers and self._keeper not in definition.keepers
        if event is None or is_barred or verdict.action is Action.STOP:
            return verdict, None
        if obstacle := self._obstacle_to(event):
            return replace(verdict, action=None, reason=obstacle), None
        if (queue := self.queues.get(job.id)) is None:
            queue = self.queues[job.id] = LogQueue(job, definition, self._keeper, self._read_upto)
        if verdict.needs_read or verdict.needs_outside or job.budget < definition.reward_min:
            return verdict, None
        final = self._final_for(queue)
        return queue.choose(verdict, lambda log: judge(may_stop=False, log=log), gas_of, now, final)

    def note_change(self, job_id: int, job: AutomationState | None) -> None:
        """Drop a job's queue if it has ended or was updated: logs that were false may now hold."""
        queue = self.queues.get(job_id)
        if queue is not None and (job is None or job.ended or _terms(job) != _terms(queue.job)):
            del self.queues[job_id]

    async def advance(self, now: int) -> set[int]:
        """Do a round's reading, up to the index's block. Return the jobs to look at again."""
        if (cursor := self._jobs.cursor) is None:
            return set()
        self._head = cursor.number
        if (to := self._jobs.take_rollback()) is not None:
            self._roll_back(to)
        if not self.queues:
            self._read_upto, self._read_from, self.failures = self._head, self._head + 1, 0
        elif time.monotonic() >= self._retry_at:
            try:
                await self._read(now)
                self.failures = 0
            except ChainError as error:  # Jobs with no event go on meanwhile.
                self.failures += 1
                self._retry_at = time.monotonic() + retry_delay(error, self.failures)
                if self.failures == 3:
                    log.warning("The logs that automations wait for cannot be read. %s", error)
        self._sift(BlockTime(now, self._head + 1))
        touched, self._touched = self._touched, set()
        return touched

    async def _read(self, now: int) -> None:
        if self._window is None:
            self._window = await proof_window(self._rpc, await get_header(self._rpc))
        signed = [queue for queue in self.queues.values() if queue.event.signer != ZERO_ADDRESS]
        if signed and self._final_at != self._head:
            self._final = await final_block(self._rpc, self._head, self._policy, self._development)
            self._final_at = self._head
            self._touched.update(queue.job.id for queue in signed if len(queue))
        if time.monotonic() >= self._period_ends_at:
            self._period_ends_at = time.monotonic() + REREAD_SECS
            self._reread_until, self._reread_next = self._reread_next, self._read_upto
        count = 0
        for _ in range(_REQUESTS_IN_A_ROUND):
            if self._read_upto < self._head:
                count += await self._read_new()
            elif self._reread_upto < self._reread_until:
                count += await self._reread()
            elif (older := await self._read_older(now)) is not None:
                count += older
            else:
                break
            if count > MANY_LOGS:
                break
        for queue in self.queues.values():
            queue.expire(self._oldest_for(queue))

    async def _read_new(self) -> int:
        queues = list(self.queues.values())
        fresh = max(self._read_upto + 1, oldest := min(map(self._oldest_for, queues)))
        last = min(self._head, fresh + self._reader.span - 1)
        first = max(oldest, self._read_from, fresh - self._reader.span + 1)
        logs = await self._reader.read(self._kinds(queues), first, last)
        seen, self._seen = self._seen, set(map(_identity, logs))
        self._read_from, self._read_upto = fresh, last
        self._deliver(logs, {q: _places(q.joined_at + 1, last) for q in queues}, seen)
        return len(logs)

    async def _reread(self) -> int:
        """Offer older blocks' logs again. A queue ignores those that it holds or has used."""
        queues = list(self.queues.values())
        starts = {q: max(self._oldest_for(q), q.joined_at - _REREAD_BLOCKS) for q in queues}
        first = max(self._reread_upto + 1, min(starts.values()))
        last = min(self._reread_until, first + self._reader.span - 1)
        logs = await self._reader.read(self._kinds(queues), first, last) if first <= last else []
        self._reread_upto = last
        self._deliver(logs, {q: _places(start, last) for q, start in starts.items()}, set())
        return len(logs)

    async def _read_older(self, now: int) -> int | None:
        """Read for the queue that has waited longest, and any that want the same blocks."""
        behind, again = {}, {}
        for queue in self.queues.values():
            if (first := queue.wants_dropped(self._room, now)) is not None:
                again[queue] = min(max(first, self._oldest_for(queue)), self._read_upto)
            elif queue.unread_upto is not None and len(queue.unsifted) < MANY_LOGS:
                behind[queue] = queue.unread_upto
        if (first_in_turn := min([*behind, *again], key=_read_at, default=None)) is None:
            return None
        first_in_turn.read_at = time.monotonic()
        if first_in_turn in again:
            return await self._read_dropped(again, again[first_in_turn])
        end = behind[first_in_turn] + self._reader.span
        return await self._read_unread({q: upto for q, upto in behind.items() if upto < end})

    async def _read_dropped(self, again: dict[LogQueue, int], first: int) -> int:
        last = min(first + self._reader.span - 1, self._read_upto)
        queues = [queue for queue, start in again.items() if first <= start <= last]
        logs = await self._reader.read(self._kinds(queues), first, last)
        self._deliver(logs, {queue: queue.dropped.take(last) for queue in queues}, set())
        return len(logs)

    async def _read_unread(self, behind: dict[LogQueue, int]) -> int:
        """Read backwards, so that a log's use is known before the log is."""
        last = max(behind.values())
        first = min(last, max(last - self._reader.span + 1, min(map(self._oldest_for, behind))))
        wanted = {
            queue: _places(max(first, self._oldest_for(queue)), upto)
            for queue, upto in behind.items()
            if upto >= first
        }
        logs = await self._reader.read(self._kinds(wanted), first, last)
        started = (await get_header(self._rpc, first)).timestamp
        self._deliver(logs, wanted, set())
        for queue in wanted:
            is_done = started <= queue.job.created_at or first <= self._oldest_for(queue)
            queue.unread_upto = None if is_done else first - 1
        return len(logs)

    def _deliver(
        self, logs: list[FoundLog], wanted: dict[LogQueue, range], seen: set[tuple[str, int]]
    ) -> None:
        alike = Counter((kind_of(each.log), each.tx_hash) for each in logs)
        by_kind: dict[EventKind, list[tuple[FoundLog, int]]] = defaultdict(list)
        for each in logs:
            if _identity(each) not in seen:
                by_kind[kind := kind_of(each.log)].append((each, alike[kind, each.tx_hash]))
        for use, _ in by_kind[self._used_kind]:
            _, job_id, keeper = use.log.topics
            if (queue := self.queues.get(int.from_bytes(job_id))) in wanted:
                position = LogPosition.unpack(int.from_bytes(use.log.data))
                queue.note_used(position, to_hex(keeper[12:]), use.log.block)
        for queue, places in wanted.items():
            ours = by_kind[_kind(queue)]
            queue.offer(e for e in ours if place_of(e[0].log.block, e[0].index_in_block) in places)

    def _sift(self, at: BlockTime) -> None:
        """Sift the queues in turns, so that a flood for one job holds up no other."""
        ends_at = time.monotonic() + _SIFTING_SECS
        if not (busy := [queue for queue in self.queues.values() if queue.unsifted]):
            return
        while busy and time.monotonic() < ends_at:
            for queue in busy:
                try:
                    if queue.sift(at, _SIFTED_IN_A_TURN):
                        self._touched.add(queue.job.id)
                except Exception:  # Anybody writes these programs, and the others must go on.
                    log.debug("A log of automation %d cannot be evaluated.", queue.job.id)
            busy = [queue for queue in busy if queue.unsifted]
        self._room = MOST_FOR_A_JOB
        while sum(min(len(queue), self._room) for queue in self.queues.values()) > MOST_IN_ALL:
            self._room //= 2
        for queue in self.queues.values():
            queue.trim(self._room)

    def _roll_back(self, to: int) -> None:
        if to < 0:
            self._touched.update(self.queues)
            self.queues.clear()
        if to < self._read_upto:
            self._read_upto, self._read_from, self._seen = to, to + 1, set()
        self._reread_upto, self._reread_until, self._reread_next = (
            min(each, to) for each in (self._reread_upto, self._reread_until, self._reread_next)
        )
        self._final, self._final_at = min(self._final, to), -1
        for job_id, queue in self.queues.items():
            # A run that was undone leaves its log unused, and the queue has let go of that log.
            if queue.last_used_in > to:
                self.queues[job_id] = queue.renewed(self._read_upto)
            queue.roll_back(to)

    def _obstacle_to(self, event: EventFilter) -> str | None:
        if self._trigger is None or event.companion != self._trigger.address:
            return f"it waits for logs from {event.companion}, which is not the `event_trigger`"
        if event.signer not in (ZERO_ADDRESS, self._keeper):
            return f"its logs need the signature of {event.signer}"
        return None

    def _final_for(self, queue: LogQueue) -> int | None:
        return None if queue.event.signer == ZERO_ADDRESS else self._final

    def _oldest_for(self, queue: LogQueue) -> int:
        """Return the first block whose logs are of use. A signer's are held as long, once final."""
        if (final := self._final_for(queue)) is not None:
            return max(0, final + 1 - HISTORY_WINDOW)
        return max(0, self._head + 1 - (self._window or HISTORY_WINDOW))

    @property
    def _used_kind(self) -> EventKind:
        assert self._trigger is not None
        return self._trigger.address, from_hex(self._trigger.topic("Used")), 3

    def _kinds(self, queues: Iterable[LogQueue]) -> set[EventKind]:
        return {self._used_kind, *map(_kind, queues)}


def _kind(queue: LogQueue) -> EventKind:
    return queue.event.emitter, queue.event.topic, queue.event.topic_count


def _read_at(queue: LogQueue) -> float:
    return queue.read_at


def _places(first: int, last: int) -> range:
    return range(place_of(first), place_of(last + 1))


def _identity(found: FoundLog) -> tuple[str, int]:
    return found.block_hash, found.index_in_block


def _terms(job: AutomationState) -> tuple[object, ...]:
    return job.revision, job.definition, job.account, job.created_at
