"""The registries' records, with named fields."""

from typing import NamedTuple

from piecework.protocol.jobs import Order


class JobView(NamedTuple):
    """What `JobRegistry.getJob` returns, under the field names of the node's API."""

    found: bool
    job_id: bytes
    owner: str
    c: bytes
    state: int
    ended_because: int
    provider_id: int
    designated: int
    model_id: int
    rate_in: int
    rate_out: int
    units_in: int
    units_out: int
    completion_tok: int
    sla_secs: int
    expires_at: int
    claimed_at: int
    task_cid: bytes
    result_cid: bytes
    gas_fee: int

    @property
    def order(self) -> Order:
        amounts = (self.rate_in, self.rate_out, self.units_in, self.units_out)
        return Order(
            self.c, self.model_id, self.sla_secs, *amounts, self.designated, self.expires_at
        )


class ProviderView(NamedTuple):
    """A provider's record, with the timestamps that its next signed changes must exceed."""

    provider_id: int
    box_key: bytes
    identity_at: int
    capacity_at: int
    asks_at: int
    listed: bool
    capacity: int
    reputation: int
