"""`piecework admin`: everything that curation does. No node is needed."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter
from cyclopts.validators import Number

from piecework.cli.automation_fees import automation_fees
from piecework.cli.options import Json
from piecework.cli.output import note, print_fields, print_json, print_table, progress, say
from piecework.cli.signing import BY_KEY, Signing
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import ZERO_ADDRESS, parse_address
from piecework.protocol.money import MAX_FEE_BPS, format_amount, parse_amount

if TYPE_CHECKING:
    from piecework.ops.admin import Curator

MAX_NAME_BYTES = 1_024
MAX_ENTRY_BYTES = 16_384
MAX_ALLOWED_MODELS = 512

Uint32 = Annotated[int, Parameter(validator=Number(gte=0, lt=2**32))]
ProviderId = Annotated[Uint32, Parameter(name="PROVIDER", help="The provider's id.")]
ModelId = Annotated[Uint32, Parameter(name="MODEL", help="The model's id.")]
Ceiling = Annotated[Uint32, Parameter(help="The most jobs that it may hold at full reputation.")]
Reputation = Annotated[
    int, Parameter(validator=Number(gte=100, lte=1000), help="From 100 to 1000.")
]
Seconds = Annotated[
    int,
    Parameter(
        validator=Number(gt=0, lt=2**32), help="The time that a provider has, from its claim."
    ),
]
Address = Annotated[str, Parameter(help="0x and 40 hex digits.")]

app = App(name="admin", help="Curate providers, models and fees, straight on the chain.")
provider = app.command(App(name="provider", help="Register providers, and manage their listings."))
model = app.command(App(name="model", help="Register, enable and disable models."))
sla = app.command(App(name="sla", help="Choose the SLAs that orders may name."))
registry = app.command(App(name="job-registry", help="Choose the job registries that take claims."))
curation = app.command(App(name="curation", help="Transfer curation, in two steps."))
app.command(automation_fees)


@asynccontextmanager
async def _transacting(
    signing: Signing, json: bool, report: dict[str, Any] | None = None
) -> AsyncIterator["Curator"]:
    """Yield an admin client, then print `report` and the transactions that the block made."""
    from piecework.ops.admin import Curator

    async with Curator.connect(
        signing=True, multisig=signing.checked_owner(), progress=progress
    ) as curator:
        yield curator
    if signing.unsigned:
        signing.write_batch(curator.safe_batch(), json)
        return
    hashes = [receipt.tx_hash for receipt in curator.receipts]
    if json:
        print_json((report or {}) | {"transactions": hashes})
    else:
        print_table((), [*(report or {}).items(), *(("transaction", each) for each in hashes)])


@app.command
async def show(*, json: Json = False) -> None:
    """Show curation, the fees, the models and the providers. Needs no key."""
    from piecework.ops.admin import Curator

    async with Curator.connect(signing=False) as curator:
        state = await curator.overview()
    if json:
        print_json(state)
        return
    gas_fee = format_amount(state["gas_fee"], state["decimals"])
    print_fields(
        {
            "treasury": state["treasury"],
            "automations' treasury": state["automation_treasury"],
            "fees": f"{state['fee_bps']} bps, and a gas fee of {gas_fee}",
            "warning": None if state["takes_claims"] else "the job registry is revoked",
        }
    )
    names = ("job_registry", "provider_registry", "automation_registry")
    registries = [{"registry": name, **state[name]} for name in names if state[name]]
    for rows in filter(None, (registries, state["models"], state["providers"])):
        say()
        cells = [["-" if cell is None else cell for cell in row.values()] for row in rows]
        print_table(list(rows[0]), cells)


@app.command
async def fees(
    *,
    fee_bps: Annotated[int | None, Parameter(validator=Number(gte=0, lte=MAX_FEE_BPS))] = None,
    gas_fee: str | None = None,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Set the fees of compute jobs that are posted from now on. One that is not given stays.

    Parameters
    ----------
    fee_bps
        The treasury's share of each charge, in hundredths of a percent, up to 1000.
    gas_fee
        The flat fee for each claimed job, in whole tokens, such as 0.03.
    """
    if fee_bps is None and gas_fee is None:
        raise InvalidInput("Give --fee-bps, --gas-fee or both. `piecework admin show` has today's.")
    async with _transacting(signing, json) as curator:
        if fee_bps is None:
            fee_bps = await curator.jobs.read("feeBps")
        if gas_fee is None:
            flat_fee = await curator.jobs.read("gasFee")
        else:
            flat_fee = parse_amount(gas_fee, await curator.contracts.usdc.read("decimals"))
        await curator.send(curator.jobs, "setFees", fee_bps, flat_fee)


@app.command
async def treasury(address: Address, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Set where the fees go, of compute jobs and of automations."""
    async with _transacting(signing, json) as curator:
        payee = curator.wallet_address(address)
        for charging in filter(None, (curator.jobs, curator.automations)):
            await curator.send(charging, "setTreasury", payee)


@app.command
async def allowlist(
    key: str,
    status: Literal["active", "revoked"],
    /,
    *,
    entry: str = "",
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Publish or revoke the hash of code that providers may run. Nothing checks it.

    Parameters
    ----------
    key
        The entry's key: 0x and 64 hex digits.
    entry
        What to log beside it, usually JSON.
    """
    if not re.fullmatch("0x[0-9a-fA-F]{64}", key):
        raise InvalidInput("An allowlist key is 0x and 64 hex digits.")
    data = _encoded(entry, MAX_ENTRY_BYTES, "An entry")
    async with _transacting(signing, json) as curator:
        code = 1 if status == "active" else 2
        await curator.send(curator.providers, "setAllowlistEntry", key, code, data)


@provider.command(name="register")
async def register_provider(
    operator: Address,
    /,
    *,
    ceiling: Ceiling,
    reputation: Reputation = 1000,
    unlisted: Annotated[bool, Parameter(help="Do not let it claim jobs yet.")] = False,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Register a provider under its operator's address, and print its id."""
    report: dict[str, Any] = {}
    async with _transacting(signing, json, report) as curator:
        terms = (curator.wallet_address(operator), ceiling, not unlisted, reputation)
        logged = await curator.send(curator.providers, "register", *terms)
        report["provider_id"] = logged.get("providerId")


@provider.command
async def set_operator(
    provider_id: ProviderId, address: Address, /, *, signing: Signing = BY_KEY, json: Json = False
) -> None:
    """Move a provider to another key. The old key stops working at once."""
    async with _transacting(signing, json) as curator:
        operator = curator.wallet_address(address)
        await curator.send(curator.providers, "setOperator", provider_id, operator)


@provider.command
async def set_listing(
    provider_id: ProviderId,
    listing: Literal["listed", "unlisted"],
    /,
    *,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Let a provider claim jobs, or stop it. It can always end those that it holds."""
    async with _transacting(signing, json) as curator:
        await curator.send(curator.providers, "setListed", provider_id, listing == "listed")


@provider.command
async def set_ceiling(
    provider_id: ProviderId, ceiling: Ceiling, /, *, signing: Signing = BY_KEY, json: Json = False
) -> None:
    """Set how many jobs a provider may hold at once."""
    async with _transacting(signing, json) as curator:
        await curator.send(curator.providers, "setCapacityCeiling", provider_id, ceiling)


@provider.command
async def set_reputation(
    provider_id: ProviderId,
    reputation: Reputation,
    /,
    *,
    signing: Signing = BY_KEY,
    json: Json = False,
) -> None:
    """Set a provider's reputation, which scales its capacity."""
    async with _transacting(signing, json) as curator:
        await curator.send(curator.providers, "setReputation", provider_id, reputation)


@provider.command
async def set_models(
    provider_id: ProviderId, models: str, /, *, signing: Signing = BY_KEY, json: Json = False
) -> None:
    """Replace the set of models that a provider may serve.

    Parameters
    ----------
    models
        Model ids between commas, such as 1,3. Or `all`, or `none`.
    """
    if not re.fullmatch(r"all|none|[0-9]{1,9}(, ?[0-9]{1,9})*", models):
        raise InvalidInput("Give model ids between commas, such as 1,3. Or `all`, or `none`.")
    model_ids = sorted(set(map(int, re.findall("[0-9]+", models))))
    if len(model_ids) > MAX_ALLOWED_MODELS:
        raise InvalidInput(f"Name at most {MAX_ALLOWED_MODELS} models, or `all`.")
    async with _transacting(signing, json) as curator:
        # The contract takes any id, so a typo here would silently lock the provider out.
        known = range(1, await curator.providers.read("nextModelId"))
        if unknown := [model_id for model_id in model_ids if model_id not in known]:
            raise InvalidInput(f"There is no model {unknown[0]}. See `piecework admin show`.")
        terms = (provider_id, model_ids, models == "all")
        await curator.send(curator.providers, "setAllowedModels", *terms)


@model.command(name="register")
async def register_model(name: str, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Register a model under a name that never changes, enable it, and print its id."""
    if not name or name != name.strip() or not name.isprintable():
        raise InvalidInput("A model's name is printable text, with no space at either end.")
    _encoded(name, MAX_NAME_BYTES, "A model's name")
    report: dict[str, Any] = {}
    async with _transacting(signing, json, report) as curator:
        names = await curator.model_names()
        if len(names) + 1 < await curator.providers.read("nextModelId"):
            note(
                "warning: The endpoint does not serve every model's name, so it may be a duplicate."
            )
        for model_id, taken in names.items():
            if taken == name:
                raise InvalidInput(f"{name!r} is model {model_id} already. Choose another name.")
        logged = await curator.send(curator.providers, "registerModel", name)
        report["model_id"] = logged.get("modelId")


@model.command
async def enable(model_id: ModelId, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Let a model take orders."""
    async with _transacting(signing, json) as curator:
        await curator.send(curator.providers, "setModelEnabled", model_id, True)


@model.command
async def disable(model_id: ModelId, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Stop new orders for a model. Those that are posted go on."""
    async with _transacting(signing, json) as curator:
        await curator.send(curator.providers, "setModelEnabled", model_id, False)


@sla.command
async def allow(seconds: Seconds, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Let orders name this SLA."""
    async with _transacting(signing, json) as curator:
        await curator.send(curator.jobs, "setSlaAllowed", seconds, True)


@sla.command
async def disallow(seconds: Seconds, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Stop new orders at this SLA."""
    async with _transacting(signing, json) as curator:
        await curator.send(curator.jobs, "setSlaAllowed", seconds, False)


@registry.command
async def authorize(address: Address, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Let a job registry take claims and change reputations."""
    address = parse_address(address)
    async with _transacting(signing, json) as curator:
        if await curator.rpc.call("eth_getCode", address, "latest") == "0x":
            raise InvalidInput(f"There is no contract at {address}. Name a job registry.")
        await curator.send(curator.providers, "setJobRegistry", address, True)


@registry.command
async def revoke(address: Address, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Stop a job registry's claims. It can still end the jobs that it holds."""
    address = parse_address(address)
    async with _transacting(signing, json) as curator:
        if not await curator.providers.read("isJobRegistry", address):
            raise InvalidInput(f"{address} is not an authorised job registry. Check the address.")
        await curator.send(curator.providers, "setJobRegistry", address, False)


@curation.command
async def offer(address: Address, /, *, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Offer curation of every registry. Nothing changes until that address accepts."""
    async with _transacting(signing, json) as curator:
        await curator.send_to_each("curation", "transferCuration", curator.wallet_address(address))


@curation.command
async def withdraw_offer(*, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Take back an offer that has not been accepted."""
    async with _transacting(signing, json) as curator:
        await curator.send_to_each("curation", "transferCuration", ZERO_ADDRESS)


@curation.command
async def accept(*, signing: Signing = BY_KEY, json: Json = False) -> None:
    """Become curation, with the key that it was offered to."""
    async with _transacting(signing, json) as curator:
        await curator.send_to_each("pendingCuration", "acceptCuration")


def _encoded(text: str, most: int, what: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    if len(data) > most:
        raise InvalidInput(f"{what} has at most {most:,} bytes.")
    return data
