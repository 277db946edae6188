"""Reading the chain through each client, and the differences that other tests count on."""

import pytest

from piecework.chain.errors import Reverted, RpcError
from piecework.chain.rpc.blocks import get_header, head_height
from piecework.chain.rpc.client import Rpc
from tests.support.clients import GWEI, each_client, through

# Creation code that returns BASEFEE, GASPRICE, NUMBER and TIMESTAMP.
CONTEXT = "0x485f523a602052436040524260605260805ff3"


@pytest.fixture
async def rpc(proxy):
    async with Rpc(proxy.url) as rpc:
        yield rpc


async def context(rpc, **fields):
    words = await rpc.call("eth_call", {"data": CONTEXT, **fields}, "pending")
    return [int(words[at : at + 64], 16) for at in range(2, len(words), 64)]


@each_client
@pytest.mark.parametrize(
    ("code", "data"), [("0x63deadbeef5f526004601cfd", "deadbeef"), ("0x5f5ffd", "")]
)
async def test_a_revert_and_its_data_are_read_from_each_clients_error(rpc, code, data):
    with pytest.raises(Reverted) as caught:
        await rpc.call("eth_call", {"data": code}, "pending")
    assert caught.value.data.hex() == data


@through("geth", "reth")
async def test_only_a_call_with_fees_sees_the_base_fee_and_it_needs_the_balance(chain, rpc):
    assert (await context(rpc))[:2] == [0, 0]
    wallet = await chain.new_wallet()
    priced = {"from": wallet.address, "gas": hex(10**5), "maxFeePerGas": hex(9 * GWEI)}
    with pytest.raises(RpcError, match="insufficient funds"):
        await context(rpc, **priced)
    await chain.set_coin(wallet.address, 10**18)
    assert (await context(rpc, **priced))[0] > 0


@through("bor", "erigon")
async def test_a_call_may_return_100_000_bytes_and_no_more(chain, rpc):
    async def returning(size):
        address = "0x" + "77" * 20
        await chain.rpc.call("anvil_setCode", address, f"0x62{size:06x}5ff3")
        return await rpc.call("eth_call", {"to": address}, "latest")

    assert len(await returning(100_000)) == 200_002
    with pytest.raises(RpcError, match="length 100001 exceeding"):
        await returning(100_001)


@through("op-reth")
async def test_op_reth_runs_a_pending_call_12_seconds_after_its_head(chain, rpc):
    await chain.mine()
    assert (await context(rpc))[3] >= (await get_header(rpc)).timestamp + 12


@through("nitro")
async def test_contracts_on_nitro_see_the_parent_chains_height(chain, proxy, rpc):
    proxy.configure(height_offset=1000)
    head = await head_height(rpc)
    block = await rpc.call("eth_getBlockByNumber", hex(head), False)
    assert int(block["number"], 16) == head == await chain.head() + 1000
    assert (await context(rpc))[2] == int(block["l1BlockNumber"], 16) == head - 1000
