"""A price is what the sender would pay."""

import pytest

from piecework.chain.abi.calls import Call
from piecework.chain.rpc.client import Rpc
from piecework.chain.settings import ChainSettings
from piecework.chain.tx.costs import current_prices
from piecework.chain.tx.policy import GWEI, Policy
from piecework.chain.tx.sender import Sender
from tests.support.proxy import answer


@pytest.mark.parametrize(
    ("suggested", "max_fee", "paid"), [(1, 500, 11), (2, 500, 12), (300, 500, 12), (300, 11, 11)]
)
async def test_gas_is_priced_within_the_senders_caps(
    chain, proxy, monkeypatch, suggested, max_fee, paid
):
    monkeypatch.setenv("PIECEWORK_MAX_PRIORITY_FEE_PER_GAS", "2gwei")
    monkeypatch.setenv("PIECEWORK_MAX_FEE_PER_GAS", f"{max_fee}gwei")
    proxy.on("eth_maxPriorityFeePerGas", answer(hex(suggested * GWEI)))
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(10 * GWEI))
    await chain.mine()
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(10 * GWEI))
    wallet = chain.wallet("keeper")
    async with (
        Rpc(proxy.url) as rpc,
        Sender.one_shot(
            rpc, wallet, chain.deployment.chain_id, ChainSettings.from_environment().policy()
        ) as sender,
    ):
        prices = await current_prices(rpc, ChainSettings.from_environment().policy())
        receipt = await sender.send(Call(wallet.address, b""))
    assert prices.per_gas == paid * GWEI
    assert prices.of_mined(receipt.gas_used, 0) == receipt.fee


async def test_a_fee_cap_below_the_base_fee_makes_gas_no_cheaper(chain):
    prices = await current_prices(chain.rpc, Policy(max_fee_per_gas=1))
    assert prices.per_gas == prices.base_fee > 1
