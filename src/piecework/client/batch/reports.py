"""A batch's reports to its caller. Amounts are atomic units."""

from dataclasses import dataclass
from typing import NamedTuple

# The output file has every problem. A report names this many, so that it stays small.
MAX_REPORTED = 100


class LineProblem(NamedTuple):
    code: str
    message: str

    @property
    def is_final(self) -> bool:
        """False if running the same command again may be enough."""
        return self.code not in ("no_provider", EXPIRED.code, CANCELLED.code, INTERRUPTED.code)


EXPIRED = LineProblem(
    "batch_expired", "No provider claimed it. Nothing was paid. Run the batch again."
)
CANCELLED = LineProblem("batch_cancelled", "It was not run. Nothing was paid. Run the batch again.")
INTERRUPTED = LineProblem(
    "batch_interrupted", "It was under way. Run the batch again to collect it."
)


@dataclass(frozen=True)
class LineError:
    line: int
    """Its number in the file, from 1, with blank lines counted."""
    custom_id: str | None
    code: str
    message: str


@dataclass(frozen=True)
class BatchPlan:
    """What a run would do. Each of the `lines` is in one of the five counts that follow."""

    lines: int
    to_order: int
    under_way: int
    """Ordered by an earlier run, and not collected yet."""
    completed: int
    failed: int
    """In an earlier run."""
    skipped: int
    """Bad lines, and lines whose model nobody serves."""
    left_out: int
    """Results of earlier runs whose lines have since been changed or removed."""
    highest_cost: int
    """The most that the lines to order and those under way can cost, fees included."""
    errors: list[LineError]
    """The first of the skipped lines."""


@dataclass(frozen=True)
class BatchCancellation:
    cancelled: int
    """Jobs that ended unpaid. The next run orders their lines again."""
    claimed: int
    """Jobs that a provider had taken. The next run collects them."""
    not_on_chain: int
    """Orders that the node does not show. It may yet post one that it had accepted."""
    unreached: int
    """Jobs that may still be open, because the node did not respond."""


@dataclass(frozen=True)
class BatchSummary:
    """A run's progress. Each of the `lines` is completed, failed or unfinished."""

    lines: int
    completed: int
    failed: int
    unfinished: int
    cost: int
    """Of the jobs that this run saw end."""
    errors: list[LineError]
    """The first of the lines that have no result. Empty until the run is over."""
    miscounted: int = 0
    """Completed lines whose billed count disagrees with their result, once the run is over."""
    stopped: BatchCancellation | None = None
    """What became of the jobs, if the run was cut short."""
