"""Jobs as the node shows them."""

from typing import Annotated, Literal

from pydantic import Field

from piecework.protocol.jobs import Cause, State
from piecework.protocol.wire.base import (
    MAX_OPS,
    MAX_WAIT_SECS,
    Address,
    Amount,
    Base64,
    Bytes32,
    Hash,
    Indexed,
    Rate,
    Wire,
)


class JobTerms(Wire):
    job_id: Hash
    owner: Address
    model_id: int
    sla_secs: int
    rate_in: Rate
    rate_out: Rate
    units_in: int
    units_out: int
    designated: int
    provider_id: int
    expires_at: int
    task_cid: str
    completion_tok: int
    state: State
    ended_because: Cause
    gas_fee: Amount
    fee: Amount
    """The protocol fee that settlement took."""


class Job(JobTerms):
    c: Bytes32
    claimed_at: int
    result_cid: str | None
    posted_block: int
    posted_at: int
    model: str | None
    fee_bps: int
    escrow: Amount
    charge: Amount
    """What the provider was paid."""
    prepaid: bool
    fail_code: str | None
    """The provider's reason for handing the job back. The chain does not vouch for it."""
    fail_detail: Base64 | None
    """The reason as a sentence, sealed to the task's result key."""

    @property
    def deadline(self) -> int:
        """The last second at which a claimed job can be settled."""
        return self.claimed_at + self.sla_secs


class OneJob(Job, Indexed):
    pass


class Jobs(Indexed):
    jobs: list[Job]
    now: int
    """The time of the next block."""


class Offers(Jobs):
    """The jobs that are leased to the polling provider."""

    lease_cursor: int
    """Send it as `after_lease` to wait for offers that are newer than these."""
    unposted: list[Job] = Field(default_factory=list)
    """With `unposted=true`: orders that the node will post together with their claims. Their
    `posted_block` is 0, and their `posted_at` is now."""
    earlier: list[Hash] = Field(default_factory=list)
    """With `only_new=true`: the jobs whose leases are no newer than `after_lease`. They are still
    open, and `jobs` leaves them out."""


class JobStatus(Indexed):
    """A job in the shape of OpenAI's background responses."""

    id: Hash
    object: Literal["job"] = "job"
    model: str | None
    status: Literal["queued", "in_progress", "completed", "failed", "cancelled"]
    in_progress_at: int | None
    result_cid: str | None
    vorq: JobTerms


class WaitRequest(Wire):
    job_ids: Annotated[list[Hash], Field(min_length=1, max_length=MAX_OPS)]
    wait_secs: Annotated[float, Field(strict=True, ge=0, le=MAX_WAIT_SECS)] = 30


class WaitAnswer(Jobs):
    """`jobs` holds those that have ended, or are claimed and past their deadline."""

    unknown: list[Hash]


class Step(Wire):
    event: Literal["posted", "claimed", "settled", "cancelled", "failed", "reclaimed"]
    at: int
    block: int
    tx_hash: Hash
    tx_gas: int
    tx_jobs: int
    """How many jobs shared the transaction."""
    gas: int
    """This job's even share of `tx_gas`, rounded up. Steps in one transaction split it."""


class Payment(Wire):
    role: Literal["provider", "treasury", "client"]
    address: Address
    amount: Amount


class Receipt(Indexed):
    job: Job
    steps: list[Step]
    payments: list[Payment]
    """Where the escrow went. Empty until a claimed job has ended."""


class Totals(Wire):
    jobs: int
    completed: int
    escrowed: Amount


class ModelTotals(Totals):
    model_id: int


class Summary(Totals, Indexed):
    by_model: list[ModelTotals]
