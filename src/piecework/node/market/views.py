"""Rows of the index, as the API shows them."""

from collections.abc import Mapping
from typing import Any

from piecework.node.catalog import Catalog, ModelEntry, ProviderEntry
from piecework.node.market.job_queries import JobRow
from piecework.protocol.bounded_json import BadJson, JsonLimits, parse_json
from piecework.protocol.ids import to_hex
from piecework.protocol.jobs import Cause, State
from piecework.protocol.money import Fees, price
from piecework.protocol.wire import discovery
from piecework.protocol.wire.jobs import Job, JobStatus, JobTerms

# A page of 1,000 such entries must stay within what a client parses.
_LOGGED_LIMITS = JsonLimits(values=800, collections=80)


def state_of(row: JobRow, now: int) -> tuple[State, Cause]:
    """Return a job's state and cause. Expiry takes no transaction, so it is derived here."""
    if row.state == State.OPEN and now > row.expires_at:
        return State.CANCELLED, Cause.EXPIRED
    return State(row.state), Cause(row.cause or 0)


def job_view(row: JobRow, catalog: Catalog, now: int) -> Job:
    state, cause = state_of(row, now)
    settled, failed = cause is Cause.SETTLED, cause is Cause.FAILED
    charge = price(row.rate_in, row.units_in, row.rate_out, row.completion_tok) if settled else 0
    model = catalog.models.get(row.model_id)
    derived = {
        "state": state,
        "ended_because": cause,
        "model": model.name if model else None,
        "provider_id": row.provider_id or 0,
        "claimed_at": row.claimed_at or 0,
        "completion_tok": row.completion_tok or 0,
        "task_cid": row.task_cid.decode(errors="replace"),
        "result_cid": row.result_cid.decode(errors="replace") if settled else None,
        "charge": charge,
        "fee": Fees(row.fee_bps, row.gas_fee).fee_on(charge),
        "fail_code": row.fail_code if failed else None,
        "fail_detail": row.fail_detail if failed else None,
    }
    return Job.model_validate(row._asdict() | derived)


def status_view(job: Job, as_of_block: int) -> JobStatus:
    return JobStatus(
        id=job.job_id,
        model=job.model,
        status=_status_of(job),
        in_progress_at=job.claimed_at or None,
        result_cid=job.result_cid,
        vorq=JobTerms(**dict(job)),
        as_of_block=as_of_block,
    )


def _status_of(job: Job) -> Any:
    if job.state is State.CANCELLED:
        return "failed" if job.ended_because in (Cause.FAILED, Cause.RECLAIMED) else "cancelled"
    return ("queued", "in_progress", "completed")[job.state]


def model_view(model: ModelEntry, hints: Mapping[str, discovery.ModelHints]) -> discovery.Model:
    hinted = dict(hints.get(model.name, ()))
    details = discovery.ModelDetails(model_id=model.id, enabled=model.enabled, **hinted)
    return discovery.Model(id=model.name, vorq=details)


def provider_view(provider: ProviderEntry, active_jobs: int) -> discovery.Provider:
    return discovery.Provider(
        provider_id=provider.id,
        operator=provider.operator,
        box_key=provider.box_key,
        evidence=logged_json(provider.evidence),
        listed=provider.listed,
        reputation=provider.reputation,
        allow_all_models=provider.allow_all_models,
        allowed_models=sorted(provider.allowed_models),
        capacity=provider.capacity,
        active_jobs=active_jobs,
    )


def logged_json(data: bytes) -> Any:
    """Parse bytes from the chain that should be JSON, or return them as hex if they are not."""
    if not data:
        return None
    try:
        return parse_json(data, _LOGGED_LIMITS)
    except BadJson:
        return {"raw": to_hex(data)}
