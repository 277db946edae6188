"""Reconciles this machine's records of calls with what the chain says that channels have cost."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from piecework.client.channels.closing import ChannelStatus
from piecework.client.channels.context import ChannelContext
from piecework.client.channels.ledger import ChainLedger
from piecework.client.channels.usage_log import DepositFee, UsageLog
from piecework.client.errors import ChannelStateError
from piecework.client.usage import UsageRow, day_of
from piecework.protocol.errors import InvalidInput


async def channel_usage(
    context: ChannelContext, channels: Sequence[ChannelStatus]
) -> list[UsageRow]:
    if not channels:
        return []
    if not isinstance(context.ledger, ChainLedger):
        raise InvalidInput("The usage of channels needs a deployment, to read their deposits.")
    recorded = context.store.usage.rows()
    rows = [row for each in channels for row in reconciled(each, recorded.get(each.id, []))]
    fees = await _deposit_fees(context.ledger, context.store.usage, [each.id for each in channels])
    return rows + [
        UsageRow(day_of(fee.paid_at), None, fee.provider_id, "deposit_fee", fee.amount)
        for fee in fees
        if fee.amount
    ]


async def _deposit_fees(
    ledger: ChainLedger, log: UsageLog, channel_ids: list[str]
) -> list[DepositFee]:
    """Return the fees, and search the logs only where the chain counts other deposits than ours."""
    confirmed, states = await ledger.confirmed_block(), await ledger.states_of(channel_ids)
    saved = log.deposit_fees()
    fees = [fee for fee in saved if fee.channel_id in states]

    def unexplained() -> list[str]:
        counts = Counter(fee.channel_id for fee in fees)
        return [key for key, state in states.items() if counts[key] != state.deposits]

    if fees:
        fees += await ledger.deposit_fees(unexplained(), max(fee.block for fee in fees) + 1)
    if again := unexplained():
        fees = [fee for fee in fees if fee.channel_id not in again]
        fees += await ledger.deposit_fees(again)
    if (lasting := [fee for fee in fees if fee.block <= confirmed]) != saved:
        with suppress(ChannelStateError):  # The next run would only search again.
            log.replace_deposit_fees(lasting)
    return fees


def reconciled(channel: ChannelStatus, recorded: list[UsageRow]) -> list[UsageRow]:
    """Return a channel's recorded calls, and a row for whatever else it has cost.

    That is negative if it closed with charges that were never claimed. Until then they may be.
    """
    rest = channel.spent - sum(row.cost for row in recorded)
    if rest > 0 or (rest and channel.state == "closed"):
        return [*recorded, UsageRow(None, None, channel.provider_id, "unrecorded", rest)]
    return recorded
