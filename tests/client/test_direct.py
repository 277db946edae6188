"""Getting money out with the node gone."""

import pytest

from piecework import (
    AsyncClient,
    InsufficientFunds,
    InvalidInput,
    JobError,
    NodeUnreachable,
    UnknownJob,
)
from piecework.protocol.jobs import Cause
from tests.cli.invoke import Cli
from tests.support.node import HOUR, Customer


@pytest.fixture
async def owner(node, chain):
    return Customer(node, await chain.new_wallet(5_000_000, coin=True))


async def test_a_wallet_cancels_reclaims_and_withdraws_by_itself(node, chain, owner, provider):
    async with AsyncClient(node.deployment, key=owner.wallet) as client:
        await client.deposit("2")
        unclaimed = await owner.post(expires_in=3 * HOUR)
        claimed = await owner.post(prepaid=True)
        await provider.claim(claimed)
        indexed = await client.job(claimed)
    await node.stop()

    async with AsyncClient(node.deployment, key=owner.wallet, patience=0) as client:
        with pytest.raises(NodeUnreachable, match="direct=True"):
            await client.withdraw()
        with pytest.raises(JobError, match="direct=True"):
            await client.cancel(unclaimed)
        with pytest.raises(JobError, match="NotCancellable"):
            await client.cancel(claimed, direct=True)
        with pytest.raises(JobError, match="still has time"):
            await client.reclaim(claimed, direct=True)
        with pytest.raises(UnknownJob, match="chain has no job"):
            await client.cancel("0x" + "11" * 32, direct=True)

        await chain.advance(HOUR + 1)
        head = await chain.head()
        for _ in range(2):
            assert (await client.cancel(unclaimed, direct=True)).ended_because is Cause.CANCELLED
            job = await client.reclaim(claimed, direct=True)
        assert (job.ended_because, await chain.head()) == (Cause.RECLAIMED, head + 2)
        for name in ("escrow", "prepaid", "fee_bps", "gas_fee", "task_cid", "owner", "c"):
            assert getattr(job, name) == getattr(indexed, name)

        with pytest.raises(InvalidInput, match="are lost"):
            await client.withdraw(to=chain.contracts.usdc.address, direct=True)
        with pytest.raises(InsufficientFunds, match=r"holds 1\.97, which is less"):
            await client.withdraw("1.970001", direct=True)
        assert (await client.withdraw("1", direct=True)).prepaid == 970_000
        await chain.set_coin(owner.address, 0)
        with pytest.raises(InsufficientFunds, match="native currency"):
            await client.withdraw(direct=True)


async def test_the_commands_need_no_node(
    node, chain, owner, provider, tmp_path, monkeypatch, capsys
):
    cli = Cli(node.deployment, tmp_path, monkeypatch, capsys)
    cli.use_key(owner.wallet)
    await cli.json("balance", "deposit", "2")
    unclaimed, claimed = await owner.post(), await owner.post()
    await provider.claim(claimed)
    await node.stop()

    assert "cancelled" in (await cli("compute", "cancel", unclaimed, "--direct")).out
    await chain.advance(HOUR + 1)
    assert (await cli.json("compute", "reclaim", claimed, "--direct"))["cost"] == 30_000
    shown = await cli.json("balance", "show", "--direct")
    assert (shown["prepaid"], shown["prepaid_committed"]) == (2_000_000, None)
    emptied = await cli.json("balance", "withdraw", "all", "--direct")
    assert (emptied["wallet"], emptied["prepaid"]) == (4_970_000, 0)


async def test_the_direct_route_needs_a_deployment(node, owner):
    async with AsyncClient(node_url=node.url, key=owner.wallet) as client:
        with pytest.raises(InvalidInput, match="needs a deployment"):
            await client.withdraw(direct=True)
