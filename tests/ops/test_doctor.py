"""`piecework doctor` finds each fault, and changes nothing."""

import sqlite3
import time
from contextlib import closing

import pytest

from piecework.chain.abi.artifacts import runtime_of
from piecework.chain.abi.calls import creation
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.policy import DEFAULT_POLICY, GWEI
from piecework.keys.wallet import Wallet
from piecework.node.blobs.opening import open_blobs
from piecework.node.db.database import Database, sqlite_url
from piecework.node.settings import NodeSettings
from piecework.ops.doctor import code
from piecework.ops.doctor.endpoint import check_clock
from piecework.ops.doctor.findings import run_check
from piecework.ops.doctor.money import check_curation, check_fees, check_key
from piecework.ops.doctor.storage import check_blob_store, check_database, check_pairing
from piecework.protocol.ids import keccak, to_hex
from tests.cli.invoke import Cli
from tests.ops.site import Site, said
from tests.support.proxy import API_KEY, answer, rpc_error


@pytest.fixture
def here(chain, tmp_path, monkeypatch, capsys):
    """A machine with the development chain's deployment."""
    return Site(chain, tmp_path, monkeypatch, capsys)


async def verdict(check):
    return " ".join(f"{each.status}: {each.message}" for each in await run_check("", check))


async def test_a_running_node_is_well_and_is_left_as_it_was(
    here, node, tmp_path, monkeypatch, capsys
):
    Cli(
        node.chain.deployment.model_copy(update={"node_url": node.url}),
        tmp_path,
        monkeypatch,
        capsys,
    )
    (home := tmp_path / "home").mkdir()
    (home / "node").symlink_to(node.folder)
    await node.sync()
    files, head = set(node.folder.rglob("*")), await here.chain.head()

    report = await here.doctor("--dir", home, "--role", "relayer")
    assert {check["status"] for check in report["checks"]} == {"ok"}, report
    assert {"node", "database", "blobs", "key"} < {check["check"] for check in report["checks"]}
    assert (set(node.folder.rglob("*")), await here.chain.head()) == (files, head)


async def test_before_a_node_has_run_nothing_is_made_for_it(here, tmp_path):
    report = await here.doctor("--dir", tmp_path / "new", "--no-node")
    assert [line.split(":")[0] for line in said(report, "warning")] == ["database", "blobs"]
    assert (report["faults"], [p.name for p in tmp_path.iterdir()]) == (0, ["deployment.json"])


async def test_faults_are_reported_together_and_without_secrets(here, proxy, postgres_url):
    proxy.on("eth_chainId", lambda request: _echo(proxy))
    here.setenv("PIECEWORK_RPC_URL", proxy.url)
    missing = f"{postgres_url}?dbname=missing&password=hunter2"
    report = await here.doctor("--database", missing)
    assert [line.split(":")[0] for line in said(report, "fault")] == ["endpoint", "database"]
    assert API_KEY not in str(report)
    assert "hunter2" not in str(report)


async def _echo(proxy):
    return rpc_error(f"no such key {API_KEY}")


@pytest.mark.both_databases
async def test_a_database_must_be_this_deployments(chain, database_url, tmp_path):
    url = str(database_url or f"sqlite:///{tmp_path}/node.db")
    settings, ours = NodeSettings(database=url), chain.deployment
    assert "warning" in await verdict(check_database(ours, settings, tmp_path))
    with closing(Database(url)) as database:
        await database.open(ours.chain_id, ours.contracts.job_registry)
    assert "ok: It is reachable" in await verdict(check_database(ours, settings, tmp_path))
    other = ours.model_copy(update={"chain_id": 1})
    assert "fault: The node's database belongs" in await verdict(
        check_database(other, settings, tmp_path)
    )


async def test_a_database_of_another_version_is_reported_and_not_migrated(chain, tmp_path):
    path = tmp_path / "node.db"
    for revision, why in (
        ("0001", "warning: It has format 0001"),
        ("9999", "fault: It has format"),
    ):
        with closing(sqlite3.connect(path)) as db:
            db.execute(f"CREATE TABLE alembic_version AS SELECT '{revision}' AS version_num")
        assert why in await verdict(check_database(chain.deployment, NodeSettings(), tmp_path))
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("alembic_version",)]
        path.unlink()
    path.write_text("not a database, though long enough to have a header")
    assert "damaged" in await verdict(check_database(chain.deployment, NodeSettings(), tmp_path))


async def test_other_code_and_other_wiring_are_faults(chain):
    at, chain_id = chain.deployment.contracts, chain.deployment.chain_id
    stray = await chain.curate(creation("AskRegistry", at.job_registry))
    miswired = at.model_copy(update={"ask_registry": stray.contract_address})
    assert "fault: AskRegistry.registry() is" in await verdict(
        code.check_contracts(chain.rpc, chain_id, miswired)
    )

    account = await chain.contracts.automation_registry.read("accountCode")
    deployed = await chain.rpc.call("eth_getCode", account, "latest")
    last = 2 * len(runtime_of("AutomationAccount"))
    altered = f"{deployed[:last]}{int(deployed[last : last + 2], 16) ^ 1:02x}{deployed[last + 2 :]}"
    await chain.rpc.call("anvil_setCode", account, altered)
    assert "is not the AutomationAccount" in await verdict(
        code.check_contracts(chain.rpc, chain_id, at)
    )


async def test_an_index_that_would_start_too_late_is_a_fault(chain, proxy):
    async def two_blocks_at_most(request):
        first, last = (int(request.params[0][end], 16) for end in ("fromBlock", "toBlock"))
        return rpc_error("too wide") if last - first > 1 else await request.forward()

    proxy.on("eth_getLogs", two_blocks_at_most)
    at, first = chain.deployment.contracts, chain.deployment.deployed_block
    async with Rpc(proxy.url) as rpc:
        assert "ok" in await verdict(code.check_first_block(rpc, at, first))
        assert "fault" in await verdict(code.check_first_block(rpc, at, await chain.head()))


async def test_a_later_setting_does_not_pass_for_the_first_logs(chain):
    await chain.mine()
    late = await chain.head()
    await chain.curate(chain.contracts.job_registry.call("setSlaAllowed", 77, True))
    found = await verdict(code.check_first_block(chain.rpc, chain.deployment.contracts, late))
    assert found.startswith("fault: The job registry's first logs")


async def test_an_endpoint_that_has_pruned_the_first_logs_is_a_fault(chain, proxy):
    proxy.on("eth_getLogs", answer(rpc_error("pruned history unavailable", 4444)))
    at, first = chain.deployment.contracts, chain.deployment.deployed_block
    async with Rpc(proxy.url) as rpc:
        assert (await verdict(code.check_first_block(rpc, at, first))).startswith("fault")


async def test_curation_on_offer_to_a_development_key_is_a_fault(chain):
    public = chain.deployment.model_copy(update={"chain_id": 1})
    offered = Wallet((1).to_bytes(32)).address
    await chain.curate(chain.contracts.job_registry.call("transferCuration", offered))
    assert f"fault: The next curation {offered} belongs to a development key" in await verdict(
        check_curation(chain.rpc, public)
    )


@pytest.mark.parametrize(
    ("age", "why"),
    [(120, "ok"), (121, "121 s old"), (-30, "ok"), (-31, "clock is 31 s behind")],
)
async def test_the_head_must_be_near_this_machines_time(chain, monkeypatch, age, why):
    head = await chain.rpc.call("eth_getBlockByNumber", "latest", False)
    now = int(head["timestamp"], 16) + age
    clock = type("Clock", (), {"time": staticmethod(lambda: now), "monotonic": time.monotonic})
    monkeypatch.setattr("piecework.ops.doctor.endpoint.time", clock)
    assert why in await verdict(check_clock(chain.rpc, 1))


async def test_a_gas_fee_under_the_cost_of_gas_loses_money(chain):
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(GWEI))
    await chain.mine()
    # With the tip, gas costs 2 gwei: 0.000912 coins for a job alone, and 0.000346 in a batch.
    without_channels = chain.deployment.model_copy(
        update={"contracts": chain.deployment.contracts.model_copy(update={"channels": None})}
    )
    for price, why in (("32", "ok"), ("33", "warning"), ("86", "warning"), ("87", "fault")):
        assert (
            await verdict(check_fees(chain.rpc, without_channels, price, DEFAULT_POLICY))
        ).startswith(why)
    # A channel takes 0.0014.
    for price, why in (("21", "is enough"), ("22", "loses money on channels")):
        assert why in await verdict(check_fees(chain.rpc, chain.deployment, price, DEFAULT_POLICY))


async def test_a_fee_that_default_clients_reject_is_advised_with_how_they_accept_it(chain):
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(GWEI))
    await chain.mine()
    assert "clients" not in await verdict(
        check_fees(chain.rpc, chain.deployment, "357", DEFAULT_POLICY)
    )
    assert "all but small jobs" in await verdict(
        check_fees(chain.rpc, chain.deployment, "358", DEFAULT_POLICY)
    )
    advice = await verdict(check_fees(chain.rpc, chain.deployment, "3000", DEFAULT_POLICY))
    for part in ("--gas-fee 4.2", "reject every job", "PIECEWORK_MAX_JOB_COST=5.2"):
        assert part in advice

    await chain.curate(chain.contracts.job_registry.call("setFees", 100, 4_200_000))
    followed = await verdict(check_fees(chain.rpc, chain.deployment, "3000", DEFAULT_POLICY))
    assert ("is enough" in followed, "PIECEWORK_MAX_JOB_COST" in followed) == (True, True)


async def test_a_key_must_have_what_its_role_needs(chain):
    async def as_role(address, role):
        return await verdict(check_key(chain.rpc, chain.deployment, address, role, DEFAULT_POLICY))

    nobody = to_hex(keccak(b"nobody")[:20])
    for role, why in (
        ("relayer", "too little for gas"),
        ("keeper", "too little for gas"),
        ("client", "too little for any job"),
        ("provider", "operates no provider"),
        ("curation", "is not curation"),
    ):
        assert "fault" in (refusal := await as_role(nobody, role))
        assert why in refusal
        assert "fault" not in await as_role(chain.wallet(role).address, role)

    provider = chain.wallet("provider").address
    await chain.curate(chain.contracts.provider_registry.call("setListed", 1, False))
    await chain.curate(chain.contracts.usdc.call("blacklist", provider))
    assert "set-listing 1 listed" in (refusal := await as_role(provider, None))
    assert "has frozen" in refusal


async def test_a_revoked_registry_a_frozen_treasury_and_an_absent_node_are_faults(here, chain):
    jobs, treasury = chain.contracts.job_registry.address, chain.wallet("treasury").address
    await chain.curate(chain.contracts.provider_registry.call("setJobRegistry", jobs, False))
    await chain.curate(chain.contracts.usdc.call("blacklist", treasury))
    frozen, revoked, absent = said(await here.doctor(), "fault")
    assert "frozen the treasury" in frozen
    assert f"job-registry authorize {jobs}" in revoked
    assert "No node answers" in absent


async def test_blobs_are_tried_out_and_must_be_the_databases_own(here, new_location, tmp_path):
    ours, other, folder = new_location(), new_location(), tmp_path / "node"
    settings = NodeSettings(blobs=ours)
    folder.mkdir()
    with closing(Database(sqlite_url(folder / "node.db"))) as database:
        deployment = here.chain.deployment
        await database.open(deployment.chain_id, deployment.contracts.job_registry)
        await open_blobs(settings, folder, database, 6)

    assert "can be written and read" in await verdict(check_blob_store(settings, folder))
    assert await verdict(check_pairing(settings, folder)) == ""
    (fault,) = said(await here.doctor("--dir", tmp_path, "--blobs", other, "--no-node"), "fault")
    assert "is not where this database's blobs are" in fault


async def test_each_of_a_relayers_keys_is_checked(here, chain):
    funded, empty = await chain.new_wallet(coin=True), await chain.new_wallet()
    here.setenv("PIECEWORK_RELAYER_KEYS", f"{funded.secret.hex()},{empty.secret.hex()}")
    (fault,) = said(await here.doctor("--role", "relayer", "--no-node"), "fault")
    assert f"{empty.address} holds 0 " in fault
