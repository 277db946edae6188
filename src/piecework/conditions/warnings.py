"""Warnings about a job that compiles, but may not do what its owner meant."""

from piecework.conditions.definition import Definition
from piecework.conditions.job import Job
from piecework.conditions.schedule import Schedule, due_time, next_due


def about_failures(job: Job, definition: Definition) -> tuple[str, ...]:
    """Warn where a file that leaves `on_failure` out may not get what it expects."""
    if job.retry is not None or (job.keepers and not definition.retry):
        return ()
    if not definition.retry:
        cause = (
            "The job keeps its `on_failure: fail`, so anyone who can make a call fail can take its "
            "rewards and end it. State `on_failure: retry` to change that."
        )
        return (str(job.place_of("").error(cause)),)
    unused = [("on_error", state.place) for state in job.state if state.on_error]
    if "max_failures" in job.places:
        unused.append(("max_failures", job.places["max_failures"]))
    return tuple(
        str(place.error(f"`{key}` has no effect without `on_failure: fail`."))
        for key, place in unused
    )


def about_due_times(job: Job, schedule: Schedule | None, now: int) -> tuple[str, ...]:
    """Warn of a new job that expires before it is ever due."""
    if schedule is None or due_time(schedule, now, 0, now):
        return ()
    first = next_due(schedule, now, 0, now)
    if first is not None and first <= now + job.duration:
        return ()
    return (str(job.place_of("duration").error("The job has no due time before it expires.")),)
