"""Jobs and results, as the commands print them."""

import json as jsonlib
from typing import TYPE_CHECKING, Any

import piecework
from piecework.cli.output import format_time, print_fields, print_json, print_table, say
from piecework.protocol.jobs import State
from piecework.protocol.money import format_amount

if TYPE_CHECKING:
    from piecework import Job, Receipt, Result

_JSON_FIELDS = (
    "model",
    "owner",
    "designated",
    "provider_id",
    "prepaid",
    "sla_secs",
    "units_in",
    "units_out",
    "completion_tok",
    "escrow",
    "charge",
    "fee",
    "gas_fee",
    "posted_at",
    "claimed_at",
    "expires_at",
    "task_cid",
    "result_cid",
    "fail_code",
)


def job_json(job: "Job") -> dict[str, Any]:
    """Return a job as `--json` prints it, with amounts in atomic units."""
    return {
        "id": job.job_id,
        "state": job.state.name.lower(),
        "ended_because": int(job.ended_because),
        **{name: getattr(job, name) for name in _JSON_FIELDS},
        "cost": _cost(job),
    }


def print_jobs(jobs: "Job | list[Job]", decimals: int, *, json: bool) -> None:
    if json:
        print_json([job_json(job) for job in jobs] if isinstance(jobs, list) else job_json(jobs))
        return
    rows = [
        (job.job_id, _status(job), job.model, format_time(job.posted_at), _cost_text(job, decimals))
        for job in (jobs if isinstance(jobs, list) else [jobs])
    ]
    print_table(("job", "state", "model", "posted", "cost"), rows)


def print_job(job: "Job", receipt: "Receipt", reason: str | None, decimals: int) -> None:
    source = "prepaid balance" if job.prepaid else "wallet"
    print_fields(
        {
            "job": job.job_id,
            "state": _status(job),
            "reason": ": ".join(filter(None, (job.fail_code, reason))) or None,
            "model": job.model,
            "owner": job.owner,
            "provider": job.provider_id or job.designated or "any",
            "escrow": f"{format_amount(job.escrow, decimals)} from the {source}",
            "cost": _cost_text(job, decimals),
            "expires": format_time(job.expires_at) if job.state is State.OPEN else None,
            "deadline": format_time(job.deadline) if job.state is State.CLAIMED else None,
        }
    )
    say()
    steps = [(s.event, format_time(s.at), s.block, f"{s.gas:,}", s.tx_hash) for s in receipt.steps]
    print_table(("step", "time", "block", "gas", "transaction"), steps)
    if receipt.payments:
        say()
        paid = [(p.role, format_amount(p.amount, decimals), p.address) for p in receipt.payments]
        print_table(("paid to", "amount", "address"), paid)


def print_result(result: "Result") -> None:
    if isinstance(result, piecework.Chat) and result.text:
        say(result.text)
    elif isinstance(result, piecework.Embeddings):
        for vector in result.vectors:
            say(jsonlib.dumps(vector))
    else:
        print_json(result.body)


def _status(job: "Job") -> str:
    return (job.ended_because if job.state.ended else job.state).name.lower()


def _cost(job: "Job") -> int | None:
    from piecework.client.spending_limit import cost_of

    return cost_of(job) if job.state.ended else None


def _cost_text(job: "Job", decimals: int) -> str:
    cost = _cost(job)
    if cost is None:
        return f"at most {format_amount(job.escrow, decimals)}"
    return format_amount(cost, decimals)
