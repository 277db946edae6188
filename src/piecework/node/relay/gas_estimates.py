"""What each operation is taken to cost before it is sent, and what is owed once it is mined."""

import time
from collections.abc import Collection, Container, Sequence

from piecework.chain.tx.sender import TxReceipt
from piecework.node.admission import sponsored_gas_queries
from piecework.node.admission.sponsored_gas_queries import Advance
from piecework.node.cluster.election import LeaderTerm
from piecework.node.relay.calls import Declined
from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.ids import to_hex

# Each alone in its transaction, with room for a token that is dearer than the development one.
GAS = {
    "post": 190_000,
    "cancel": 60_000,
    "claim": 250_000,
    "submitAndSettle": 250_000,
    "fail": 250_000,
    "reclaim": 250_000,
    "depositWithAuthorization": 200_000,
    "withdrawWithSignature": 150_000,
}
ORDER_GAS = GAS["post"] + GAS["cancel"]
# A deposit includes getting the money out again. Its two exempt withdrawals fit in this.
DEPOSIT_GAS = GAS["depositWithAuthorization"] + GAS["withdrawWithSignature"]
# The token asks a wallet's code about its signature (ERC-1271), at any price in gas.
MOST_FOR_A_DEPOSIT = 300_000
DEAR_DEPOSIT = Declined(
    "unknown",
    message="The owner has code, with which a deposit reverts or takes over "
    f"{MOST_FOR_A_DEPOSIT:,} gas. Approve the job registry and call its deposit() yourself.",
)
_AT_A_PAYERS_WORD = ("post", "claim", "depositWithAuthorization", "withdrawWithSignature")


def overruns(
    operations: Sequence[Operation], gas_used: int, wasted: Container[int]
) -> list[Advance]:
    """A line that did nothing owes its share. One that a payer could make dear owes the excess.

    A receipt does not say which line used the gas, so the lines share it evenly.
    """
    share, owed = gas_used // len(operations), []
    for line, operation in enumerate(operations):
        kind, first = operation.kind, operation.args[0]
        job_id = to_hex(first) if kind == "claim" else None
        wallet = operation.payer or (first if isinstance(first, str) else "")
        if line in wasted:
            owed.append(Advance(wallet, share, concerns=job_id))
        elif kind in _AT_A_PAYERS_WORD and share > GAS[kind]:
            owed.append(Advance(wallet, share - GAS[kind], operation.job_id, job_id))
    return owed


async def note_gas(
    term: LeaderTerm, operations: Sequence[Operation], receipt: TxReceipt, wasted: Collection[int]
) -> None:
    """For each mined transaction. `wasted` has the lines that were skipped, or all if it failed."""
    # The price of data is no wallet's doing, and on a dear day would use up everybody's credit.
    gas_used = receipt.gas_used - receipt.gas_for_data
    if owed := overruns(operations, gas_used, wasted):
        await term.write(sponsored_gas_queries.charge, owed, int(time.time()))
    if operations[0].kind == "depositWithAuthorization" and not wasted:
        await term.write(
            sponsored_gas_queries.give_back,
            [sponsored_gas_queries.partial_withdrawal(operations[0].args[0])],
        )
    # In a batch a post takes a fraction of its tariff. A lone one is not worth a commit.
    share = -(-gas_used // len(operations))
    posted = [op.job_id for line, op in enumerate(operations) if op.job_id and line not in wasted]
    if len(posted) > 1 and share < GAS["post"]:
        await term.write(sponsored_gas_queries.lower, posted, share + GAS["cancel"])
