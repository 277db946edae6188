"""What a job has cost its owner, for the SDK, the commands and the dashboard alike."""

from typing import NamedTuple, Protocol

from piecework.protocol.jobs import Cause
from piecework.protocol.money import Fees, price


class BilledTerms(Protocol):
    """The part of a job that decides its cost."""

    @property
    def rate_in(self) -> int: ...
    @property
    def rate_out(self) -> int: ...
    @property
    def units_in(self) -> int: ...
    @property
    def units_out(self) -> int: ...
    @property
    def completion_tok(self) -> int: ...


class JobCost(NamedTuple):
    """A job's cost in atomic units: the provider's charge, and the treasury's two fees."""

    charge: int = 0
    fee: int = 0
    gas_fee: int = 0

    @property
    def total(self) -> int:
        return self.charge + self.fee + self.gas_fee


def job_cost(job: BilledTerms, cause: int, fees: Fees) -> JobCost:
    """Return the cost of a job that ended for this cause. One that nobody claimed is free."""
    if cause == Cause.SETTLED:
        units_out = min(job.completion_tok, job.units_out)
        charge = price(job.rate_in, job.units_in, job.rate_out, units_out)
        return JobCost(charge, fees.fee_on(charge), fees.gas_fee)
    return JobCost(gas_fee=fees.gas_fee if cause in (Cause.FAILED, Cause.RECLAIMED) else 0)
