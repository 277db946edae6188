"""A job's receipt: its transactions, their gas, and who was paid what."""

import asyncio
from typing import Any

from piecework.node.app import Node
from piecework.node.errors import chain_unreachable
from piecework.node.indexer import index_queries
from piecework.node.market import job_queries
from piecework.node.market.catalog import Catalog
from piecework.node.market.job_queries import JobRow, Phase
from piecework.protocol.jobs import Cause
from piecework.protocol.money import Fees, price, refund, settlement
from piecework.protocol.wire.jobs import Job, Payment, Receipt, Step

PHASES: tuple[Phase, ...] = ("posted", "claimed", "ended")


async def receipt_of(node: Node, row: JobRow, job: Job) -> Receipt:
    reached = [phase for phase in PHASES if getattr(row, f"{phase}_tx")]
    steps = await asyncio.gather(*(_step(node, row, phase) for phase in reached))
    payments = []
    if row.claimed_tx and row.ended_tx:
        moment = (row.ended_block, row.ended_log_index)
        payees = Catalog.from_history(
            await node.database.read(index_queries.payee_history, *moment)
        )
        payments = payments_of(job, payees)
    return Receipt(job=job, steps=steps, payments=payments, as_of_block=node.block)


async def _step(node: Node, row: JobRow, phase: Phase) -> Step:
    block, at, tx_hash = (getattr(row, f"{phase}_{part}") for part in ("block", "at", "tx"))
    mined = await node.rpc.call("eth_getTransactionReceipt", tx_hash)
    if mined is None:  # a reorg that the index has yet to see, or an endpoint that lags
        raise chain_unreachable()
    tx_gas = int(mined["gasUsed"], 16)
    tx_jobs = max(
        1, await node.database.read(job_queries.jobs_in_transaction, phase, block, tx_hash)
    )
    event: Any = Cause(row.cause).name.lower() if phase == "ended" else phase
    share = -(-tx_gas // tx_jobs)
    return Step(
        event=event, at=at, block=block, tx_hash=tx_hash, tx_gas=tx_gas, tx_jobs=tx_jobs, gas=share
    )


def payments_of(job: Job, payees: Catalog) -> list[Payment]:
    cap = price(job.rate_in, job.units_in, job.rate_out, job.units_out)
    fees = Fees(job.fee_bps, job.gas_fee)
    settled = job.ended_because is Cause.SETTLED
    payout = settlement(cap, job.charge, fees) if settled else refund(cap, fees)
    operator = payees.providers[job.provider_id].operator
    return [
        Payment(role="provider", address=operator, amount=payout.provider),
        Payment(role="treasury", address=payees.treasury, amount=payout.treasury),
        Payment(role="client", address=job.owner, amount=payout.client),
    ]
