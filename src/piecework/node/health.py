"""Problems that keep a node from taking new work, while it still serves reads and settles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class HealthProblem:
    """One cause that /readyz reports."""

    code: str
    """A stable word for alerts to match, such as `storage_full`."""
    message: str
    """The cause and the remedy. Anyone can read it, so it holds no URL, path or secret."""


Check = Callable[[], Iterable[HealthProblem]]


class HealthChecks:
    """Collects the problems that the parts of one process report."""

    def __init__(self) -> None:
        self._checks: list[Check] = []

    def watch(self, check: Check) -> None:
        """Add a check. It runs several times a second, so it must not do I/O."""
        self._checks.append(check)

    @property
    def problems(self) -> tuple[HealthProblem, ...]:
        return tuple(problem for check in self._checks for problem in check())
