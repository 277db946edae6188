"""Automations, estimates and diagnoses, as the commands print them."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from piecework.cli.output import note, print_fields, print_json, print_table, say
from piecework.protocol.ids import ZERO_ADDRESS, to_hex
from piecework.protocol.money import format_amount

if TYPE_CHECKING:
    from piecework import AsyncAutomations, Automation, AutomationRun, Estimate
    from piecework.conditions import Definition


def automation_json(automation: "Automation") -> dict[str, Any]:
    """Return an automation as `--json` prints it, with amounts in atomic units."""
    from piecework.conditions.outline import outline

    fields, definition = dict(vars(automation)), automation.definition
    fields["definition"] = definition and outline(definition)
    fields["history"] = [
        vars(run) | {"revert_data": to_hex(run.revert_data), "log": run.log and run.log._asdict()}
        for run in automation.history
    ]
    if definition is not None:
        names = ("reward_min", "reward_max", "at_basefee", "gas", "keepers")
        fields |= {name: getattr(definition, name) for name in names}
        fields["max_runs"] = definition.runs or None
    return fields


async def show_automation(client: "AsyncAutomations", automation: "Automation", json: bool) -> None:
    if json:
        print_json(automation_json(automation))
        return
    definition, decimals = automation.definition, await client.decimals()
    variables = ", ".join(f"{name} = {value}" for name, value in automation.variables.items())
    print_fields(
        {
            "automation": automation.id,
            "name": automation.name or None,
            "description": automation.description or None,
            "labels": ", ".join(automation.labels) or None,
            "status": _status(automation),
            "health": None if automation.ended else health_text(automation),
            "runs": _runs(automation),
            **({} if definition is None else _terms(definition, decimals)),
            "next due": automation.next_due and _time(automation.next_due),
            "variables": variables or None,
            "unspent": None if automation.ended_because else _unspent(automation, decimals),
            "expires": None if automation.ended_because else _time(automation.expires_at),
            "owner": automation.owner,
            "account": automation.account,
            "compute job": " ".join(automation.compute_jobs) or None,
            "not returned": _unreturned(automation),
        }
    )
    if automation.history:
        say()
        rows = [_run_row(run, decimals) for run in automation.history]
        print_table(("run", "time", "reward", "keeper", "transaction", "outcome"), rows)


def print_automations(automations: "list[Automation]", decimals: int, *, json: bool) -> None:
    if json:
        print_json(list(map(automation_json, automations)))
        return
    rows = [
        (
            a.id,
            a.status,
            "-" if a.ended else a.health or "unknown",
            _runs(a),
            _unspent(a, decimals),
            _time(a.expires_at),
            a.name,
        )
        for a in automations
    ]
    print_table(("id", "status", "health", "runs", "unspent", "expires", "name"), rows)
    if faulty := [a for a in automations if not (a.healthy or a.ended)]:
        say()
        print_table((), [(a.id, health_text(a)) for a in faulty])


def print_warnings(warnings: tuple[str, ...]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def print_estimate(estimate: "Estimate", decimals: int, *, json: bool) -> None:
    tokens = partial(format_amount, decimals=decimals)
    print_warnings(estimate.warnings)
    if json:
        print_json(asdict(estimate))
        return
    suggested, assumption = estimate.suggested_reward, ""
    if estimate.gas_today is None:
        use = "cannot be measured today"
        assumption = f" and the calls use {estimate.assumed_gas:,} gas, which is a guess"
    else:
        use = f"use about {estimate.gas_today:,} today"
    escrow = estimate.suggested_escrow
    rising = f"min: {tokens(suggested.min)}, max: {tokens(suggested.max)}"
    print_fields(
        {
            "fee": f"{tokens(estimate.fee)} = {tokens(estimate.creation_fee)} creation + "
            f"{tokens(estimate.maintenance_fee)} maintenance + "
            f"{tokens(estimate.protocol_fee)} protocol",
            "escrow": f"{tokens(estimate.escrow)} of rewards. What no run earns comes back.",
            "gas": f"{estimate.gas:,} for the calls, which {use}",
            "a run costs": f"{tokens(estimate.run_cost)} today, if the native currency costs "
            f"{tokens(estimate.coin_price)} (--coin-price){assumption}",
            "a run pays": tokens(estimate.reward)
            + (", which is too little" if estimate.reward < estimate.run_cost else ""),
            "suggested reward": f"{tokens(suggested.min)}, or to outlast a spike "
            f"{{{rising}, at_basefee: {suggested.at_basefee}}}"
            + (f", which escrows {tokens(escrow)}" if escrow else ""),
        }
    )


def _terms(definition: "Definition", decimals: int) -> dict[str, str | None]:
    from piecework.conditions import describe, describe_schedule

    reward = format_amount(definition.reward_min, decimals)
    if definition.reward_max > definition.reward_min:
        reward += f", rising to {format_amount(definition.reward_max, decimals)} with the base fee"
    return {
        **{condition.title: condition.text for condition in describe(definition)},
        "schedule": describe_schedule(definition.schedule) if definition.schedule else None,
        "reward": reward,
        "keepers": " ".join(definition.keepers) or None,
    }


def health_text(automation: "Automation") -> str:
    return f"{automation.health or 'unknown'}: {automation.health_cause}"


def _status(automation: "Automation") -> str:
    from piecework.automation.state import END_REASONS

    if not automation.ended:
        return automation.status
    if automation.ended_because is None:
        return f"evicted. `piecework automation evict {automation.id}` returns its money."
    waiting = ". Its funds stay until its compute job ends." if automation.awaits_sweep else ""
    return f"{automation.status}: {END_REASONS[automation.ended_because]}{waiting}"


def _unreturned(automation: "Automation") -> str | None:
    if not automation.unreturned:
        return None
    tokens = ("the native currency" if t == ZERO_ADDRESS else t for t in automation.unreturned)
    return f"{', '.join(tokens)}. `piecework automation sweep {automation.id}` tries again."


def _runs(automation: "Automation") -> str:
    most = automation.definition.runs if automation.definition else 0
    return f"{automation.runs} of {most}" if most else str(automation.runs)


def _unspent(automation: "Automation", decimals: int) -> str:
    return format_amount(automation.budget, decimals)


def _run_row(run: "AutomationRun", decimals: int) -> tuple[object, ...]:
    failed = run.failed_call
    outcome = "succeeded" if failed is None else f"call {failed + 1} failed: {run.reason}"
    outcome += f", on a log of block {run.log.block}" if run.log else ""
    reward = format_amount(run.reward, decimals)
    return run.number, _time(run.at), reward, run.keeper, run.tx_hash, outcome


def _time(seconds: int) -> str:
    from piecework.conditions.language.literals import format_time

    return format_time(seconds)
