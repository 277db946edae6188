import pytest

from piecework.protocol.ids import ZERO_ADDRESS
from tests.cli.invoke import Cli

SOMEONE = "0x" + "ab" * 20
KEY = "0x" + "cd" * 32


@pytest.fixture
def cli(chain, tmp_path, monkeypatch, capsys):
    return Cli(chain.deployment, tmp_path, monkeypatch, capsys)


async def test_show_reports_the_chain_without_a_key(cli, chain, monkeypatch):
    monkeypatch.setenv("PIECEWORK_KEY", "not a key")
    state = await cli.json("admin", "show")

    assert state["job_registry"]["curation"] == chain.wallet("curation").address
    assert (state["fee_bps"], state["gas_fee"]) == (100, 30_000)
    assert [model["name"] for model in state["models"]] == chain.deployment.models
    assert state["providers"][0]["operator"] == chain.wallet("provider").address
    assert "a gas fee of 0.03" in (await cli("admin", "show")).out


async def test_a_provider_is_registered_and_its_standing_changed(cli, chain):
    read = chain.contracts.provider_registry.read
    made = await cli.json("admin", "provider", "register", SOMEONE, "--ceiling", 8, "--unlisted")
    new = made["provider_id"]
    assert (await read("idOf", SOMEONE), await read("isListed", new)) == (new, False)

    await cli.json("admin", "provider", "set-listing", new, "listed")
    await cli.json("admin", "provider", "set-reputation", new, 100)
    assert (await read("isListed", new), await read("reputationOf", new)) == (True, 100)

    await cli.json("admin", "provider", "set-ceiling", new, 0)
    assert await read("effectiveCap", new) == 0

    successor = "0x" + "ef" * 20
    await cli.json("admin", "provider", "set-operator", new, successor)
    assert (await read("idOf", SOMEONE), await read("idOf", successor)) == (0, new)


@pytest.mark.parametrize(
    ("models", "allowed"), [("2", [False, True]), ("1,2", [True, True]), ("none", [False, False])]
)
async def test_allowed_models_are_replaced_whole(cli, chain, models, allowed):
    read = chain.contracts.provider_registry.read
    await cli.json("admin", "provider", "set-models", 1, models)
    assert [await read("modelAllowed", 1, model) for model in (1, 2)] == allowed

    await cli.json("admin", "provider", "set-models", 1, "all")
    assert await read("modelAllowed", 1, 1)


async def test_a_model_is_registered_once_and_can_be_disabled(cli, chain):
    read = chain.contracts.provider_registry.read
    new = (await cli.json("admin", "model", "register", "org/big:fp8"))["model_id"]
    assert f"is model {new} already" in await cli.error("admin", "model", "register", "org/big:fp8")

    await cli.json("admin", "model", "disable", new)
    assert not await read("modelEnabled", new)
    await cli.json("admin", "model", "enable", new)
    assert await read("modelEnabled", new)


async def test_a_name_on_the_chain_cannot_steer_the_terminal(cli, chain):
    await chain.curate(chain.contracts.provider_registry.call("registerModel", "\x1b[2J[red]x\ny"))
    assert r"\x1b[2J[red]x\ny" in (await cli("admin", "show")).out


async def test_the_fee_that_is_not_given_stays(cli, chain):
    read = chain.contracts.job_registry.read
    await cli.json("admin", "fees", "--gas-fee", "0.5")
    assert (await read("feeBps"), await read("gasFee")) == (100, 500_000)
    await cli.json("admin", "fees", "--fee-bps", 1000)
    assert (await read("feeBps"), await read("gasFee")) == (1000, 500_000)


async def test_slas_the_treasury_and_the_allowlist_are_set(cli, chain):
    jobs, providers = chain.contracts.job_registry, chain.contracts.provider_registry
    await cli.json("admin", "sla", "allow", 60)
    await cli.json("admin", "sla", "disallow", 3600)
    assert [await jobs.read("allowedSla", sla) for sla in (60, 3600)] == [True, False]

    await cli.json("admin", "treasury", SOMEONE)
    assert await jobs.read("treasury") == SOMEONE
    assert await chain.contracts.automation_registry.read("treasury") == SOMEONE

    await cli.json("admin", "allowlist", KEY, "active", "--entry", '{"kind": "cvm-image"}')
    assert await providers.read("allowlistStatus", KEY) == 1
    await cli.json("admin", "allowlist", KEY, "revoked")
    assert await providers.read("allowlistStatus", KEY) == 2


async def test_automation_fees_that_are_not_given_stay_and_bad_ones_are_rejected(cli, chain):
    before = await cli.json("admin", "automation-fees")
    assert before["transactions"] == []

    changes = ("--creation-min", "0.25", "--protocol-bps", 0, "--max-duration", "800d")
    await cli.json("admin", "automation-fees", *changes)
    changed = {"creation_min": 250_000, "protocol_bps": 0, "max_duration": 800 * 86_400}
    assert await cli.json("admin", "automation-fees") == before | changed
    assert (await chain.contracts.automation_registry.read("quote", 60, 1_000))[0] == 250_000
    assert "0.25 up to 5,000 pending" in (await cli("admin", "automation-fees")).out

    too_much = ("admin", "automation-fees", "--eviction-reward", "1")
    assert "must fit in --maintenance-min" in await cli.error(*too_much)


async def test_a_job_registry_is_revoked_and_authorised(cli, chain):
    address = chain.contracts.job_registry.address
    await cli.json("admin", "job-registry", "revoke", address)
    assert not (await cli.json("admin", "show"))["takes_claims"]
    await cli.json("admin", "job-registry", "authorize", address)
    assert (await cli.json("admin", "show"))["takes_claims"]


async def test_curation_moves_only_when_accepted_and_a_half_done_move_resumes(cli, chain):
    jobs, providers = chain.contracts.job_registry, chain.contracts.provider_registry
    heir = await chain.new_wallet(coin=True)
    await cli.json("admin", "curation", "offer", heir.address)
    assert await jobs.read("curation") == chain.wallet("curation").address

    await chain.send(heir, jobs.call("acceptCuration"))
    cli.use_key(heir)
    assert len((await cli.json("admin", "curation", "accept"))["transactions"]) == 2
    for registry in (providers, chain.contracts.automation_registry):
        assert await registry.read("curation") == heir.address


async def test_new_curation_is_told_to_accept_first_and_only_once(cli, chain):
    heir = await chain.new_wallet(coin=True)
    await cli.json("admin", "curation", "offer", heir.address)
    cli.use_key(heir)
    assert "admin curation accept` first" in await cli.error("admin", "sla", "allow", 60)

    await cli.json("admin", "curation", "accept")
    assert "is curation already" in await cli.error("admin", "curation", "accept")


async def test_a_withdrawn_offer_cannot_be_accepted(cli, chain):
    heir = await chain.new_wallet(coin=True)
    await cli.json("admin", "curation", "offer", heir.address)
    await cli.json("admin", "curation", "withdraw-offer")

    cli.use_key(heir)
    assert "has not been offered" in await cli.error("admin", "curation", "accept")


async def test_another_key_is_told_that_it_is_not_curation(cli, chain):
    cli.use_key(chain.wallet("client"))
    assert "is not curation" in await cli.error("admin", "sla", "allow", 60)


async def test_typos_are_rejected_before_any_transaction(cli, chain):
    operator, token = chain.wallet("provider").address, chain.contracts.usdc.address
    slips = {
        ("provider", "register", operator, "--ceiling", 1): "already operates a provider",
        ("provider", "set-ceiling", 99, 1): "No provider has that id",
        ("provider", "set-models", 1, "1,99"): "There is no model 99",
        ("provider", "set-models", 1, "chat"): "model ids between commas",
        ("model", "disable", 99): "No model has that id",
        ("model", "register", "chat "): "no space at either end",
        ("model", "register", "x" * 1025): "at most 1,024 bytes",
        ("fees",): "Give --fee-bps, --gas-fee or both",
        ("fees", "--gas-fee", "0.0000001"): "6 decimal places",
        ("treasury", ZERO_ADDRESS): "Nobody can act for",
        ("treasury", token): "Nobody can act for",
        ("treasury", "0xAb" + "ab" * 19): "wrong checksum",
        ("allowlist", "0x12", "active"): "64 hex digits",
        ("job-registry", "authorize", SOMEONE): "no contract at",
        ("job-registry", "revoke", SOMEONE): "not an authorised job registry",
    }
    head = await chain.head()
    for arguments, reason in slips.items():
        assert reason in await cli.error("admin", *arguments)
    assert "1000" in await cli.error("admin", "fees", "--fee-bps", 1001, status=2)
    assert "100" in await cli.error("admin", "provider", "set-reputation", 1, 99, status=2)
    assert await chain.head() == head
