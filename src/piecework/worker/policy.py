"""The worker's decisions, without any I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from piecework.protocol.ids import job_id_of
from piecework.protocol.jobs import FAIL_GRACE, Ask, Order
from piecework.protocol.wire.jobs import Job
from piecework.worker.models import DEFAULT_TIMEOUT, RELAY_MARGIN, ServedModel

STANDARD_SLAS = (3_600, 86_400)
# At the lowest reputation a provider gets a tenth of the capacity that it asks for.
CAPACITY_PER_SLOT = 10
FIRST_RETRY_SECS = 0.25
LAST_RETRY_SECS = 900.0
OUTAGE_RETRY_SECS = 5.0


@dataclass(frozen=True)
class Listing:
    """A served model in the chain's terms."""

    model: ServedModel
    provider_id: int
    model_id: int
    rate_in: int
    rate_out: int
    slas: tuple[int, ...]

    @property
    def asks(self) -> list[Ask]:
        return [Ask(self.model_id, sla, self.rate_in, self.rate_out) for sla in self.slas]


def ask_changes(published: Sequence[Ask], wanted: Sequence[Ask]) -> list[Ask]:
    """The quotes that turn `published` into `wanted`. None, if they are the same."""
    kept = {(ask.model_id, ask.sla) for ask in wanted}
    withdrawn = [Ask(a.model_id, a.sla, 0, 0) for a in published if (a.model_id, a.sla) not in kept]
    return withdrawn + [ask for ask in wanted if ask not in published]


def order_of(job: Job) -> Order:
    return Order(
        job.c,
        job.model_id,
        job.sla_secs,
        job.rate_in,
        job.rate_out,
        job.units_in,
        job.units_out,
        job.designated,
        job.expires_at,
    )


def objection_to(job: Job, listing: Listing) -> str | None:
    """Why an offer is not worth claiming, if it is not."""
    if job.job_id != job_id_of(job.owner, job.c):
        return "its id does not come from its owner and commitment"
    if job.designated not in (0, listing.provider_id):
        return "it is designated to another provider"
    if job.model_id != listing.model_id:
        return "it is for another model"
    if job.sla_secs not in listing.slas:
        return f"an SLA of {job.sla_secs} s is not served"
    if job.rate_in < listing.rate_in or job.rate_out < listing.rate_out:
        return "it pays less than the ask"
    return None


def hand_back_is_free(claimed_at: int, now: int) -> bool:
    """Whether a hand-back that is sent now can be counted on to land within the grace."""
    return now < claimed_at + FAIL_GRACE - RELAY_MARGIN


def time_allowed(timeout: float, claimed_at: int, sla_secs: int, now: int) -> float:
    """How long a back end may take from now.

    A job that is resumed after its grace has nothing more to lose, so it gets a whole try.
    """
    keeps_grace = timeout <= DEFAULT_TIMEOUT and hand_back_is_free(claimed_at, now)
    last_moment = claimed_at + (FAIL_GRACE if keeps_grace else sla_secs) - RELAY_MARGIN
    return max(0, min(timeout, last_moment - now))


def retry_delay(failures: int, *, outage: bool = False) -> float:
    """How long to leave a job alone after it could not be claimed this many times.

    An `outage` of the node, such as an empty relayer, is not the job's fault and may end any time.
    """
    longest = OUTAGE_RETRY_SECS if outage else LAST_RETRY_SECS
    return float(min(FIRST_RETRY_SECS * 4 ** min(failures - 1, 10), longest))
