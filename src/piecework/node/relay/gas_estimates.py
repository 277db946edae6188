"""Gas estimates for operations, and the sponsored gas that a mined transaction adds or frees."""

import time
from collections.abc import Collection, Container, Sequence

from piecework.chain.tx.journal import TxReceipt
from piecework.node.cluster.election import LeaderTerm
from piecework.node.relay.kinds import KINDS
from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.outcomes import OpReverted
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.node.sponsorship.sponsored_gas_queries import GasCharge
from piecework.protocol.ids import to_hex

GAS = {name: kind.gas for name, kind in KINDS.items()}
# What a wallet is charged includes its way out.
SPONSORED_GAS = {name: kind.gas + GAS.get(kind.exit_kind or "", 0) for name, kind in KINDS.items()}
# The token asks a wallet's code about its signature (ERC-1271), at any price in gas.
MAX_DEPOSIT_GAS = 300_000
MAX_CHANNEL_DEPOSIT_GAS = 500_000
COSTLY_CHANNEL_DEPOSIT = OpReverted(
    "unknown",
    message="The payer has code, with which a deposit reverts or takes over "
    f"{MAX_CHANNEL_DEPOSIT_GAS:,} gas. Approve the channel router and call its deposit() yourself.",
)
COSTLY_DEPOSIT = OpReverted(
    "unknown",
    message="The owner has code, with which a deposit reverts or takes over "
    f"{MAX_DEPOSIT_GAS:,} gas. Approve the job registry and call its deposit() yourself.",
)


DEPOSIT_LIMITS = {
    "depositWithAuthorization": (MAX_DEPOSIT_GAS, COSTLY_DEPOSIT),
    "channelDeposit": (MAX_CHANNEL_DEPOSIT_GAS, COSTLY_CHANNEL_DEPOSIT),
    "channelSponsoredDeposit": (MAX_CHANNEL_DEPOSIT_GAS, COSTLY_CHANNEL_DEPOSIT),
}


def wallet_of(operation: Operation) -> str:
    """Return the wallet whose tokens the operation moves, or an empty string."""
    kind, first = KINDS[operation.kind], operation.args[0]
    if kind.channel_function is not None:
        return str(operation.args[1][2][0]) if kind.pays_gas_fee else ""
    return operation.payer or (first if isinstance(first, str) else "")


def overruns(
    operations: Sequence[Operation], gas_used: int, wasted: Container[int]
) -> list[GasCharge]:
    """Return the charges: a wasted line's share, or the excess of one that called the token.

    A receipt does not say which line used the gas, so the lines share it evenly.
    """
    share, owed = gas_used // len(operations), []
    for line, operation in enumerate(operations):
        kind, first = operation.kind, operation.args[0]
        job_id = to_hex(first) if kind == "claim" else None
        wallet = wallet_of(operation)
        if line in wasted:
            owed.append(GasCharge(wallet, share, concerns=job_id, is_waste=kind == "postAndClaim"))
        elif KINDS[kind].calls_token and share > GAS[kind]:
            repaid_by = operation.job_id if kind == "post" else None
            owed.append(GasCharge(wallet, share - GAS[kind], repaid_by, job_id))
    return owed


async def record_gas(
    term: LeaderTerm, operations: Sequence[Operation], receipt: TxReceipt, wasted: Collection[int]
) -> None:
    """Update the sponsored gas. `wasted` has the skipped lines, or all if the call reverted."""
    # The price of data is no wallet's doing, and a spike in it would use up everybody's credit.
    gas_used = receipt.gas_used - receipt.gas_for_data
    if owed := overruns(operations, gas_used, wasted):
        ids = [operation.id for operation in operations]
        await term.write(sponsored_gas_queries.charge, owed, int(time.time()), ids)
    if operations[0].kind == "depositWithAuthorization":
        owner = wallet_of(operations[0])
        if wasted:  # Its owner can make it fail for free, and could do so without end.
            await term.write(sponsored_gas_queries.forfeit, sponsored_gas_queries.cash_out(owner))
        else:
            renewed = sponsored_gas_queries.partial_withdrawal(owner)
            await term.write(sponsored_gas_queries.give_back, [renewed])
    # In a batch a post takes a fraction of its estimate. A lone one is not worth a commit.
    share = -(-gas_used // len(operations))
    posted = [op.job_id for line, op in enumerate(operations) if op.job_id and line not in wasted]
    if operations[0].kind == "post" and len(posted) > 1 and share < GAS["post"]:
        await term.write(sponsored_gas_queries.lower, posted, share + GAS["cancel"])
