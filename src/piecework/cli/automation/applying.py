"""`piecework automation apply`, and how it shows its plan."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from piecework.cli.automation.options import connect
from piecework.cli.options import Json, MaxJobCost
from piecework.cli.output import note, print_json, say
from piecework.cli.signing import BY_KEY, Signing
from piecework.protocol.money import format_amount
from piecework.protocol.text import safe

if TYPE_CHECKING:
    from piecework.client.automations.apply.steps import ApplyPlan


async def apply(
    paths: Annotated[list[str], Parameter(name="PATH")],
    /,
    *,
    dry_run: bool = False,
    prune: bool = False,
    replace: tuple[int, ...] = (),
    params: Annotated[tuple[str, ...], Parameter(name="--set")] = (),
    max_job_cost: MaxJobCost = None,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Make your automations match a folder of job files, by name. It is safe to repeat.

    It creates, updates and renews them. An unchanged file sends nothing.

    Parameters
    ----------
    paths
        Job files, or folders to search for them.
    dry_run
        Show the plan and its cost, and send nothing. With --from it needs no key.
    prune
        Delete each of your pending automations whose name no file has.
    replace
        The id of an ended automation to create again, with all its runs and funds.
    params
        name=value, for every file that has that param. Repeat it for more.
    """
    from piecework.cli.automation.job_folders import read_jobs

    owner = signing.owner if dry_run else signing.checked_owner()
    jobs = read_jobs(paths, params, whole=prune, output=signing.output)
    writes_batch = signing.unsigned and not dry_run
    prints_batch = writes_batch and signing.output is None
    async with connect(owner=owner, max_job_cost=max_job_cost) as client:
        note(f"Comparing {len(jobs)} job file{'s' * (len(jobs) != 1)} with the chain.")
        out = note if json or prints_batch else say
        show = partial(_show_plan, decimals=await client.decimals(), out=out)
        if dry_run or writes_batch:
            plan = await client.plan_apply(jobs, prune=prune, replace=replace)
            show(plan)
            steps = list(plan.steps)
            if writes_batch:
                signing.save_batch(await client.safe_batch(plan.total))
            elif plan.shortfall:
                note(f"warning: {plan.shortfall}")
        else:
            steps = await client.apply(jobs, prune=prune, replace=replace, on_plan=show)
    if json and not prints_batch:
        print_json([{"file": step.file, "id": step.id, "action": step.action} for step in steps])
    elif dry_run:
        note("This was a dry run. Nothing was sent.")


def _show_plan(plan: "ApplyPlan", decimals: int, out: Callable[[str], None]) -> None:
    for step in plan.steps:
        about = ", ".join(filter(None, [step.file, f"automation {step.id}" if step.id else ""]))
        out(safe(f'{step.action} "{step.name}" ({about})', keep=""))
        for line in step.diff:
            out(f"  {line}")
        if step.action != "unchanged":
            out(f"  {_cost(step.plan.fee, step.plan.escrow, decimals)}")
        for warning in step.plan.warnings:
            out(f"  warning: {warning}")
    counts = Counter[str](step.action for step in plan.steps)
    todo = ", ".join(f"{counts[verb]} to {verb}" for verb in ("create", "update", "delete"))
    out(f"\n{todo}, {counts['unchanged']} unchanged.")
    if plan.costs:
        total = _cost(plan.total.fee, plan.total.escrow, decimals)
        out(f"In all, {total}. With funds, the owner pays {' and '.join(plan.costs)}, plus gas.")


def _cost(fee: int, escrow: int, decimals: int) -> str:
    fees, rewards = (format_amount(each, decimals) for each in (fee, escrow))
    return f"{fees} in fees and {rewards} of rewards to escrow"
