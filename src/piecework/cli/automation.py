"""`piecework automation`: jobs that make contract calls when a condition holds."""

from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from piecework.cli import automation_views as views
from piecework.cli.automation_options import (
    AutomationId,
    File,
    Hosts,
    Owner,
    Params,
    Salt,
    connect,
    read_job_file,
)
from piecework.cli.options import Json, MaxJobCost
from piecework.cli.output import note, print_fields, print_json, print_table, progress, say
from piecework.cli.signing import BY_KEY, Signing
from piecework.cli.templates import template_names, template_summary, template_text
from piecework.protocol.errors import InvalidInput
from piecework.protocol.money import format_amount

if TYPE_CHECKING:
    from piecework import AsyncAutomations, Automation

Status = Literal["pending", "executed", "failed", "cancelled", "evicted"]

app = App(name="automation", help="Have contract calls made when a condition holds.")


@app.command(sort_key=0)
async def create(
    file: File,
    /,
    *,
    params: Params = (),
    salt: Salt = None,
    max_fee: str | None = None,
    max_job_cost: MaxJobCost = None,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Create an automation from a job file, and pay its fees, rewards and funds.

    Parameters
    ----------
    max_fee
        The most to pay in fees, in whole tokens. The default is what `estimate` shows, with room
        for a fee that rises meanwhile.
    """
    job = read_job_file(file, params)
    async with connect(owner=signing.checked_owner(), max_job_cost=max_job_cost) as client:
        if signing.unsigned:
            plan = await client.plan_create(job, salt=salt, max_fee=max_fee)
            await signing.write_plan(client, plan, json)
        else:
            await _print(client, await client.create(job, salt=salt, max_fee=max_fee), json)


@app.command(sort_key=1)
async def estimate(
    file: File,
    /,
    *,
    params: Params = (),
    coin_price: str | None = None,
    owner: Owner = None,
    json: Json = False,
) -> None:
    """Show a job file's fees, its gas and a reward that keepers will take. Sends nothing.

    Parameters
    ----------
    coin_price
        The price of the native currency (1 ETH), in whole tokens. The default assumes 3000.
    """
    job = read_job_file(file, params)
    async with connect(owner=owner) as client:
        found = await client.estimate(job, coin_price=coin_price)
        views.print_estimate(found, await client.decimals(), json=json)


@app.command(sort_key=2)
async def update(
    automation_id: AutomationId,
    file: Annotated[File | None, Parameter(name="FILE")] = None,
    /,
    *,
    params: Params = (),
    reward: str | None = None,
    add_budget: str | None = None,
    extend: str | None = None,
    recompile: bool = False,
    reseal: Annotated[bool | None, Parameter(negative="--no-reseal")] = None,
    max_job_cost: MaxJobCost = None,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Replace a pending automation's definition, or give it more reward, budget or time.

    Only what the file changes is changed. An unchanged file sends nothing.

    Parameters
    ----------
    reward
        The new reward for each run, in whole tokens. It cannot go down.
    add_budget
        Whole tokens to add, for one with `runs: unlimited`.
    extend
        Time to add, such as 90d.
    recompile
        Replace what an earlier piecework compiled, even if the file is unchanged.
    reseal
        Seal unchanged `compute:` tasks anew, at today's prices and with new ids. --no-reseal keeps
        a task that an earlier piecework sealed, which cannot be compared with the file.
    """
    from piecework.client.automations.options import UpdateOptions

    if params and file is None:
        raise InvalidInput("--set fills in a job file's params. Name the file.")
    job = None if file is None else read_job_file(file, params)
    changes = UpdateOptions(
        reward=reward, add_budget=add_budget, extend=extend, recompile=recompile, reseal=reseal
    )
    async with connect(owner=signing.checked_owner(), max_job_cost=max_job_cost) as client:
        if signing.unsigned:
            plan = await client.plan_update(automation_id, job, **changes)
            await signing.write_plan(client, plan, json)
        else:
            await _print(client, await client.update(automation_id, job, **changes), json)


@app.command(sort_key=3)
async def delete(
    automation_id: AutomationId, /, *, signing: Signing = BY_KEY, json: Json = False
) -> None:
    """Cancel a pending automation. Its funds and rewards come back, less the cancellation fee."""
    async with connect(owner=signing.checked_owner()) as client:
        if signing.unsigned:
            await signing.write_plan(client, await client.plan_delete(automation_id), json)
        else:
            await _print(client, await client.delete(automation_id), json)


@app.command(sort_key=4)
async def show(automation_id: AutomationId, /, *, json: Json = False) -> None:
    """Show an automation, its runs, and why any of them failed."""
    async with connect() as client:
        automation = await client.get(automation_id)
        views.print_warnings(automation.warnings)
        await _print(client, automation, json)


@app.command(name="list", sort_key=5)
async def list_automations(
    *,
    name: str = "",
    description: str = "",
    labels: Annotated[tuple[str, ...], Parameter(name=("--label", "--labels"))] = (),
    status: Status | None = None,
    owner: Annotated[Owner, Parameter(name="--owner")] = None,
    everyones: Annotated[bool, Parameter(name="--all")] = False,
    json: Json = False,
) -> None:
    """List your automations, newest first.

    Parameters
    ----------
    name
        Only those with this in their name, in either letter case.
    description
        Only those with this in their description.
    labels
        Only those with this label. Repeat it for more.
    status
        Only those with this status.
    everyones
        Those of every owner.
    """
    async with connect(owner=owner) as client:
        found = await client.list(
            name=name, description=description, labels=labels, status=status, everyones=everyones
        )
        for automation in () if everyones else found:
            views.print_warnings(automation.warnings)
        views.print_automations(found, await client.decimals(), json=json)


@app.command(sort_key=6)
async def check(automation_id: AutomationId, /, *, hosts: Hosts = (), json: Json = False) -> None:
    """Say why an automation is not running: each clause, with its present values."""
    async with connect(allow_hosts=hosts) as client:
        automation = await client.get(automation_id)
        views.print_warnings(automation.warnings)
        views.print_diagnosis(automation, await client.check(automation_id), json=json)


@app.command(sort_key=7)
async def wait(
    automation_id: AutomationId,
    /,
    *,
    runs: int | None = None,
    timeout: float | None = None,
    json: Json = False,
) -> None:
    """Wait until an automation has ended, and show it.

    Parameters
    ----------
    runs
        Stop waiting once it has run this many times in all.
    timeout
        Give up after this many seconds. The automation goes on.
    """
    async with connect() as client:
        with progress(f"Waiting for automation {automation_id}. Ctrl-C leaves it pending."):
            automation = await client.wait(automation_id, runs=runs, timeout=timeout)
        await _print(client, automation, json)


@app.command(sort_key=8)
async def execute(automation_id: AutomationId, /, *, hosts: Hosts = (), json: Json = False) -> None:
    """Run an automation as a keeper would, and earn its reward. `withdraw` collects that."""
    async with connect(allow_hosts=hosts) as client:
        await _print(client, await client.execute(automation_id), json)


@app.command(sort_key=9)
async def evict(automation_id: AutomationId, /, *, json: Json = False) -> None:
    """End an automation whose duration has run out, and return its owner's money."""
    async with connect() as client:
        await _print(client, await client.evict(automation_id), json)


@app.command(sort_key=10)
async def sweep(automation_id: AutomationId, /, *, json: Json = False) -> None:
    """Send what an ended automation's own account still holds to its owner."""
    async with connect() as client:
        await _print(client, await client.sweep(automation_id), json)


@app.command(sort_key=11)
async def account(*, salt: Salt = None, owner: Owner = None, json: Json = False) -> None:
    """Print the address of your default account, or of a salt's, before or after it is in use."""
    async with connect(owner=owner) as client:
        address = await client.account(salt)
        if json:
            print_json({"account": address, "owner": client.address})
        else:
            say(address)


@app.command(sort_key=12)
async def call(
    to: str,
    function: str | None = None,
    /,
    *args: str,
    data: str | None = None,
    value: str = "0",
    salt: Salt = None,
    automation_id: Annotated[int | None, Parameter(name="--id")] = None,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Make a call from an account of yours: the default one, unless you name another.

    Parameters
    ----------
    to
        The address to call.
    function
        Such as 'transfer(address,uint256)'.
    args
        Its arguments, as the contract sees them. A list is '[1, 2]'.
    data
        Whole calldata, instead of a function.
    value
        Wei to send, out of the account's own balance.
    automation_id
        Use this automation's account.
    """
    from piecework.client.automations.options import CallOptions
    from piecework.conditions.language.literals import parse_bytes, parse_integer

    options = CallOptions(
        data=None if data is None else parse_bytes(data),
        value=parse_integer(value, 0, 2**256 - 1),
        salt=salt,
        automation_id=automation_id,
    )
    async with connect(owner=signing.checked_owner()) as client:
        plan = await client.plan_call(to, function, args, **options)
        if signing.unsigned:
            await signing.write_plan(client, plan, json)
            return
        sent = await client.send(plan)
    if json:
        print_json({"account": plan.account, "transactions": sent.transactions})
    else:
        print_fields({"account": plan.account, "transaction": sent.transactions[-1]})


@app.command(sort_key=13)
async def withdraw(*, to: str | None = None, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Take what the registry owes you: rewards, and refunds that could not be delivered.

    Parameters
    ----------
    to
        The address to pay, if not your own.
    """
    async with connect(owner=signing.checked_owner()) as client:
        if signing.unsigned:
            await signing.write_plan(client, await client.plan_withdraw(to=to), json)
            return
        amount = await client.withdraw(to=to)
        if json:
            print_json({"amount": amount})
        elif amount:
            say(f"Withdrew {format_amount(amount, await client.decimals())}")
        else:
            note(f"The registry owes {client.address} nothing.")


@app.command(sort_key=14)
def templates(
    name: Annotated[str | None, Parameter(completer=lambda _: template_names())] = None,
    /,
    *,
    json: Json = False,
) -> None:
    """List the job files that come with piecework, or print one to start from.

    Parameters
    ----------
    name
        The template to print.
    """
    if name is None:
        rows = [(each, template_summary(each)) for each in template_names()]
        if json:
            print_json([{"name": each, "summary": summary} for each, summary in rows])
        else:
            print_table(("name", "summary"), rows)
    elif json:
        print_json({"text": template_text(name)})
    else:
        say(template_text(name).removesuffix("\n"))


@app.command(sort_key=15)
def schema(*, json: Annotated[Json, Parameter(show=False)] = False) -> None:
    """Print the JSON Schema of job files, for an editor."""
    from piecework import conditions

    print_json(conditions.schema())


async def _print(client: "AsyncAutomations", automation: "Automation", json: bool) -> None:
    views.print_automation(automation, await client.decimals(), json=json)
