import time

import pytest

from piecework.chain.errors import DeploymentError
from piecework.chain.rpc.client import Rpc
from piecework.devnet.chain import dev_chain
from tests.support.chain import Chain, isolated

NODE_URL = "http://127.0.0.1:0"


async def model_names(chain):
    events = map(chain.contracts.decode, await chain.rpc.call("eth_getLogs", {"fromBlock": "0x0"}))
    return [event.args["name"] for event in events if event.name == "ModelRegistered"]


async def test_a_new_chain_is_ready_for_a_job(chain):
    contracts, providers = chain.contracts, chain.contracts.provider_registry
    for role in ("curation", "client", "provider", "keeper", "relayer", "treasury"):
        address = chain.deployment.accounts[role].address
        assert chain.wallet(role).address == address
        assert int(await chain.rpc.call("eth_getBalance", address, "latest"), 16) > 10**18

    assert await contracts.usdc.read("balanceOf", chain.wallet("client").address) == 10_000_000_000
    assert await providers.read("idOf", chain.wallet("provider").address) == 1
    assert await providers.read("isListed", 1)
    assert await providers.read("reputationOf", 1) == 1_000
    assert await providers.read("isJobRegistry", contracts.job_registry.address)
    assert await model_names(chain) == chain.deployment.models == ["chat", "all-MiniLM-L6-v2"]


async def test_a_restart_keeps_keys_receipts_and_logs_and_adds_a_new_model(tmp_path, deployed):
    async with dev_chain(tmp_path, node_url=NODE_URL) as first, Rpc(first.rpc_url) as rpc:
        chain = Chain(first, rpc)
        await chain.advance(100_000)
        receipt = await chain.curate(chain.contracts.job_registry.call("setFees", 7, 0))
    assert first.contracts.job_registry != deployed.contracts.job_registry
    assert not (tmp_path / "deployment.json").exists()

    async with (
        dev_chain(tmp_path, node_url="http://127.0.0.1:1", chat_model="b", block_time=60) as again,
        Rpc(again.rpc_url) as rpc,
    ):
        chain = Chain(again, rpc)
        assert (again.contracts, again.accounts) == (first.contracts, first.accounts)
        assert (again.node_url, again.models[0]) == ("http://127.0.0.1:1", "b")
        assert await chain.contracts.job_registry.read("feeBps") == 7
        assert await rpc.call("eth_getLogs", {"blockHash": receipt.block_hash}) == receipt.logs
        assert await rpc.call("eth_getTransactionReceipt", receipt.tx_hash)
        assert await model_names(chain) == ["chat", "all-MiniLM-L6-v2", "b"]
        assert await chain.now() > time.time() + 99_000
        assert not await rpc.call("anvil_getAutomine")


async def test_a_folder_that_lost_its_state_is_not_taken_for_a_working_chain(tmp_path):
    async with dev_chain(tmp_path, node_url=NODE_URL):
        pass
    (tmp_path / "chain" / "state.json").unlink()
    with pytest.raises(DeploymentError, match="has lost its contracts"):
        async with dev_chain(tmp_path, node_url=NODE_URL):
            pass


async def test_what_one_test_does_to_the_shared_chain_the_next_does_not_see(deployed):
    async with isolated(deployed) as chain:
        head = await chain.head()
        receipt = await chain.curate(chain.contracts.job_registry.call("setFees", 7, 0))
        await chain.advance(100_000)
        await chain.automine(False)

    async with isolated(deployed) as chain:
        assert await chain.head() == head
        assert await chain.now() == pytest.approx(time.time(), abs=30)
        assert await chain.rpc.call("eth_getTransactionReceipt", receipt.tx_hash) is None
        assert await chain.rpc.call("anvil_getAutomine")
