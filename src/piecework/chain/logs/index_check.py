"""Holds an index back until it agrees with the contracts, and repairs it if it does not."""

import math
import time
from collections.abc import Callable

from piecework.chain.logs.checksums import VerifiedBlock
from piecework.chain.logs.verifier import ChecksumStore, CrossCheck, LogVerifier
from piecework.runtime.retry import Backoff

_REPAIR_BACKOFF = Backoff(0.5, 300)


class IndexCheck:
    """The check at start-up. It runs between the follower's passes, while the sink is still."""

    def __init__(
        self,
        sink: ChecksumStore,
        verifier: LogVerifier,
        cross_check: CrossCheck | None,
        start_over: Callable[[], None],
    ) -> None:
        self._sink = sink
        self._verifier = verifier
        self._cross_check = cross_check
        self._start_over = start_over
        self._has_passed = self._has_started_over = False
        self._resumed_at: VerifiedBlock | None = None
        self._difference: str | None = None
        self._repairs = 0
        self._repair_at = -math.inf

    @property
    def is_due(self) -> bool:
        return self._cross_check is not None and not self._has_passed

    async def resume_from(self, block: int) -> None:
        """Note where a stored index ended, so that what is added to it is read twice."""
        if (checksum := await self._sink.checksum_at(block)) is not None:
            self._resumed_at = VerifiedBlock(block, checksum)

    def rolled_back(self, *, is_rebuild: bool) -> None:
        """Note a rollback. A reorg casts no doubt on the logs, so only a rebuild is rechecked."""
        self._resumed_at = self._difference = None
        self._has_passed = self._has_passed and not is_rebuild

    async def reread_since_resuming(self) -> bool:
        """Return whether logs were missed. No contract state shows a post that stays open."""
        since, self._resumed_at = self._resumed_at, None
        return since is not None and (await self._verifier.reread(since) or 0) > 0

    async def difference(self) -> str | None:
        """Return where the index and the contracts differ. Raises ChainError."""
        assert self._cross_check is not None
        if self._difference is None or time.monotonic() >= self._repair_at:
            self._difference = await self._cross_check(True)
        if self._difference is None:
            self._has_passed, self._repairs, self._repair_at = True, 0, -math.inf
        return self._difference

    async def repair(self) -> None:
        """Look for the missing logs, with a longer pause after each attempt."""
        if time.monotonic() < self._repair_at:
            return
        verified, surplus = await self._sink.last_verified(), None
        if verified is not None:
            surplus = await self._verifier.reread(verified, self._repairs)
        if (surplus or 0) <= 0:
            surplus = await self._verifier.reread(None, self._repairs)
        # The sink may be damaged. It is kept if the endpoint has less history than it was made of.
        if surplus == 0 and not self._has_started_over:
            self._has_started_over = True
            self._start_over()
        self._repairs += 1
        self._repair_at = time.monotonic() + _REPAIR_BACKOFF.delay(self._repairs)
