"""`piecework admin automation-fees`."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number

from piecework.cli.options import Json, given, parsing_option
from piecework.cli.output import print_fields, print_json, progress
from piecework.cli.signing import BY_KEY, Signing
from piecework.protocol.errors import InvalidInput
from piecework.protocol.money import MAX_FEE_BPS, format_amount, parse_amount

if TYPE_CHECKING:
    from piecework.client.automations.registry import FeeSettings

Count = Annotated[int | None, Parameter(validator=Number(gte=0, lt=2**32))]
Share = Annotated[int | None, Parameter(validator=Number(gte=0, lte=MAX_FEE_BPS))]


@Parameter(name="*")
@dataclass(frozen=True)
class FeeOptions:
    """The fee settings to change.

    Parameters
    ----------
    creation_min
        The creation fee, in whole tokens as every amount here, for a short queue.
    creation_max
        The creation fee for a long queue.
    queue_low
        The pending automations up to which the queue is short.
    queue_high
        The pending automations from which it is long.
    maintenance_min
        The maintenance fee for a short duration.
    maintenance_max
        The maintenance fee for a long duration.
    days_low
        The days up to which a duration is short.
    days_high
        The days from which it is long.
    protocol_bps
        The share of the escrowed rewards, in hundredths of a percent, up to 1000.
    protocol_min
        The least protocol fee.
    cancellation_bps
        The share of the unspent rewards that a deletion costs, up to 1000.
    eviction_reward
        What an eviction earns, out of the maintenance fee.
    min_reward
        The least reward for a run.
    max_duration
        The longest duration, from 731d to 3660d.
    """

    creation_min: str | None = None
    creation_max: str | None = None
    queue_low: Count = None
    queue_high: Count = None
    maintenance_min: str | None = None
    maintenance_max: str | None = None
    days_low: Count = None
    days_high: Count = None
    protocol_bps: Share = None
    protocol_min: str | None = None
    cancellation_bps: Share = None
    eviction_reward: str | None = None
    min_reward: str | None = None
    max_duration: str | None = None


async def automation_fees(
    *, changes: FeeOptions | None = None, signing: Signing = BY_KEY, json: Json = False
) -> None:
    """Show the fees of automations, or set those of the ones that are created from now on.

    A setting that is not given stays.
    """
    from piecework.client.automations.registry import AutomationRegistry
    from piecework.ops.admin import Curator

    new = given(**asdict(changes or FeeOptions()))
    if (multisig := signing.checked_owner()) and not new:
        raise InvalidInput("Name a setting to change. Without --unsigned, this shows them.")
    async with Curator.connect(signing=bool(new), multisig=multisig, progress=progress) as curator:
        registry = AutomationRegistry(curator.rpc, curator.deployment)
        await registry.verify()
        fees = await registry.fee_settings()
        if new:
            fees = fees._replace(**{k: _parsed(k, v, registry.decimals) for k, v in new.items()})
            await curator.send(registry.contract, "setFees", fees)
    if multisig:
        signing.write_batch(curator.safe_batch(), json)
        return
    hashes = [receipt.tx_hash for receipt in curator.receipts]
    if json:
        print_json(fees._asdict() | {"transactions": hashes})
    else:
        print_fields(_describe(fees, registry.decimals) | {"transaction": next(iter(hashes), None)})


def _parsed(name: str, value: int | str, decimals: int) -> int:
    from piecework.conditions.language.literals import parse_duration

    if isinstance(value, int):
        return value
    with parsing_option(name):
        return parse_duration(value) if name == "max_duration" else parse_amount(value, decimals)


def _describe(fees: "FeeSettings", decimals: int) -> dict[str, Any]:
    from piecework.conditions.language.literals import format_duration

    tokens = partial(format_amount, decimals=decimals)
    return {
        "creation": f"{tokens(fees.creation_min)} up to {fees.queue_low:,} pending, rising to "
        f"{tokens(fees.creation_max)} at {fees.queue_high:,}",
        "maintenance": f"{tokens(fees.maintenance_min)} up to {fees.days_low:,} days, rising to "
        f"{tokens(fees.maintenance_max)} at {fees.days_high:,}",
        "protocol": f"{fees.protocol_bps} bps of the rewards, at least {tokens(fees.protocol_min)}",
        "cancellation": f"{fees.cancellation_bps} bps of the unspent rewards",
        "eviction reward": tokens(fees.eviction_reward),
        "least reward": tokens(fees.min_reward),
        "longest duration": format_duration(fees.max_duration),
    }
