"""Compute jobs' deadlines, folded from the job registry's events. No I/O."""

from dataclasses import dataclass, replace

from piecework.chain.abi.events import Event

EVENTS = ("Posted", "Claimed", "Settled", "Ended")


@dataclass(frozen=True, slots=True)
class ComputeJob:
    """A compute job that has not ended."""

    sla_secs: int
    expires_at: int
    claimed_at: int | None = None

    @property
    def overdue_at(self) -> int | None:
        """Return when it can be reclaimed. Its provider may still settle at the deadline itself."""
        return None if self.claimed_at is None else self.claimed_at + self.sla_secs + 1


def fold(job: ComputeJob | None, event: Event) -> ComputeJob | None:
    if event.name == "Posted":
        return ComputeJob(event.args["slaSecs"], event.args["expiresAt"])
    if event.name == "Claimed" and job is not None:
        return replace(job, claimed_at=event.args["claimedAt"])
    return None
