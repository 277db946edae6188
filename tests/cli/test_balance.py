import pytest

from tests.cli.invoke import Cli


@pytest.fixture
def cli(node, tmp_path, monkeypatch, capsys):
    return Cli(node.deployment, tmp_path, monkeypatch, capsys)


async def test_a_wallet_with_no_eth_deposits_and_withdraws(cli, chain):
    cli.use_key(await chain.new_wallet(tokens=5_000_000))
    friend = (await chain.new_wallet()).address

    funded = await cli.json("balance", "deposit", "2.5")
    assert (funded["wallet"], funded["prepaid"]) == (2_500_000, 2_500_000)
    await cli.json("balance", "withdraw", "1", "--to", friend)
    assert await chain.contracts.usdc.read("balanceOf", friend) == 1_000_000
    assert "prepaid  1.5" in (await cli("balance", "show")).out

    emptied = await cli.json("balance", "withdraw", "all")
    assert (emptied["wallet"], emptied["prepaid"]) == (4_000_000, 0)


async def test_an_amount_that_cannot_move_says_why(cli):
    assert "whole tokens" in await cli.error("balance", "deposit", "1,5")
    assert "holds 10000, which is less" in await cli.error("balance", "deposit", "10001")
    assert "holds 0, which is less" in await cli.error("balance", "withdraw", "1")
