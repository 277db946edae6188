import pytest
from eth_abi import abi

from piecework.chain.abi.artifacts import error_name
from piecework.chain.abi.calls import Call
from piecework.chain.errors import DeploymentError, Reverted
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.contract import Contract
from piecework.chain.rpc.simulation import simulate
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.chain.tx.sender import Sender
from piecework.ops.deploy.steps import deploy_registries
from piecework.protocol.errors import InvalidInput

NOBODY = "0x" + "ab" * 20


async def test_a_read_gives_one_value_or_a_tuple_with_lower_case_addresses(chain):
    jobs = chain.contracts.job_registry
    assert await jobs.read("treasury") == chain.wallet("treasury").address
    assert await jobs.read("escrowOf", bytes(32)) == (0, 0, False)
    assert (await jobs.read("getJob", "0x" + "01" * 32))[:3] == (False, bytes(32), "0x" + "00" * 20)


async def test_a_read_can_name_its_block(chain):
    jobs = chain.contracts.job_registry
    receipt = await chain.curate(jobs.call("setFees", 7, 0))
    assert await jobs.read("feeBps", block=receipt.block - 1) == 100
    assert await jobs.read("feeBps", block=receipt.block) == 7


async def test_a_simulation_gives_the_result_and_changes_nothing(chain):
    registry = chain.contracts.provider_registry
    call = registry.call("registerModel", "new")
    result = await simulate(chain.rpc, call, chain.wallet("curation").address)
    assert registry.decode_result("registerModel", result) == await registry.read("nextModelId")


async def test_a_revert_carries_our_errors_name_or_the_tokens_words(chain):
    with pytest.raises(Reverted, match="NotCuration") as ours:
        await simulate(chain.rpc, chain.contracts.job_registry.call("setFees", 1, 1), NOBODY)
    assert error_name(ours.value.data) == ours.value.name == "NotCuration"

    with pytest.raises(Reverted) as tokens:
        await simulate(chain.rpc, chain.contracts.usdc.call("transfer", NOBODY, 1), NOBODY)
    assert tokens.value.name is None
    assert tokens.value.message == abi.decode(["string"], tokens.value.data[4:])[0]


async def test_any_bytes_in_a_string_decode_to_text_that_can_be_stored(chain):
    registry = chain.contracts.provider_registry
    data = registry.call("registerModel", "").data[:4] + abi.encode(
        ["bytes"], [b"a\0b\xff\xc3\xa9"]
    )
    [log] = (await chain.curate(Call(registry.address, data))).logs

    event = chain.contracts.decode(log)
    assert (event.name, event.args) == (
        "ModelRegistered",
        {"modelId": 3, "name": "a\ufffdb\ufffdé"},
    )
    assert chain.contracts.decode({**log, "address": NOBODY}) is None
    assert chain.contracts.decode({**log, "topics": ["0x" + "00" * 32]}) is None


async def test_a_value_outside_its_type_is_a_clear_error(chain):
    chain.contracts.job_registry.call("setFees", 65_535, 0)
    with pytest.raises(InvalidInput, match="does not fit"):
        chain.contracts.job_registry.call("setFees", 65_536, 0)


async def test_a_deployment_for_another_chain_or_without_code_is_rejected(chain):
    await chain.contracts.verify()
    with pytest.raises(DeploymentError, match="serves chain 31337"):
        await Contracts(chain.rpc, chain.deployment.model_copy(update={"chain_id": 1})).verify()

    chain.deployment.contracts.ask_registry = NOBODY
    contracts = Contracts(chain.rpc, chain.deployment)
    with pytest.raises(DeploymentError, match="no AskRegistry"):
        await contracts.verify()
    with pytest.raises(DeploymentError, match="does not implement"):
        await contracts.ask_registry.read("registry")


async def test_a_deployer_who_is_not_curation_hands_the_role_over(chain):
    curation, token = chain.wallet("curation"), chain.contracts.usdc.address
    deployer = await chain.new_wallet(coin=True)
    async with Sender.one_shot(
        chain.rpc, deployer, chain.deployment.chain_id, DEFAULT_POLICY
    ) as sender:
        addresses = await deploy_registries(sender, token, curation.address, NOBODY)

    providers = Contract(chain.rpc, "ProviderRegistry", addresses.provider_registry)
    jobs = Contract(chain.rpc, "JobRegistry", addresses.job_registry)
    for registry in (providers, jobs):
        assert await registry.read("curation") == deployer.address
        await chain.send(curation, registry.call("acceptCuration"))
    assert await providers.read("isJobRegistry", jobs.address)
    assert await providers.read("curation") == await jobs.read("curation") == curation.address
