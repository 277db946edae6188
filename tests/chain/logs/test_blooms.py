"""A block's receipts must give the same events as its logs, or the audit would see a loss."""

from piecework.chain.logs.blooms import events_by_receipts
from piecework.chain.logs.reader import LogReader


async def test_receipts_give_what_the_logs_do_when_the_token_moves_too(chain):
    contracts, wallet = chain.contracts, chain.wallet("client")
    await chain.send(wallet, contracts.usdc.call("approve", contracts.job_registry.address, 5))
    block = (await chain.send(wallet, contracts.job_registry.call("deposit", 5))).block

    by_receipts = await events_by_receipts(chain.rpc, contracts.log_filter, block)
    by_logs = await LogReader(chain.rpc, contracts.log_filter).in_range(block, block)
    assert [e.name for e in by_receipts] == [e.name for e in by_logs] == ["Deposited"]
