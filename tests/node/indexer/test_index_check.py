"""The index is compared with the contracts before it is served."""

import pytest

from piecework import AsyncAutomations
from piecework.chain.registries import state_diff
from tests.node.cluster.test_cluster import cluster  # noqa: F401
from tests.node.test_chain_faults import LOGS, readiness
from tests.support import eventually
from tests.support.clients import each_client
from tests.support.contracts import counting, deploy
from tests.support.node import CHAT, HOUR, NodeUnderTest, refusal_of
from tests.support.proxy import answer, rpc_error


@pytest.fixture(autouse=True)
def _mining_is_quick(monkeypatch):
    monkeypatch.setattr(state_diff, "LONGEST_MINING_SECS", 0.05)


def hide_logs(proxy):
    proxy.on(LOGS, answer([]))
    proxy.on("eth_getBlockReceipts", answer(rpc_error("no such method", -32601)))


@pytest.fixture
async def new_node(chain, tmp_path):
    node = NodeUnderTest(chain, tmp_path / "new")
    yield node
    await node.stop()
    await node.http.aclose()


@each_client
async def test_a_first_start_on_empty_answers_serves_nothing_until_it_has_the_logs(new_node, proxy):
    hide_logs(proxy)
    await new_node.start(rpc_url=proxy.url)
    assert await readiness(new_node, "index_mismatch") == 503
    assert (await new_node.http.get("/servingz")).status_code == 503
    assert refusal_of(await new_node.http.get("/evm/chain")) == (503, "index_mismatch")

    proxy.heal()
    assert await readiness(new_node, "ready") == 200
    assert HOUR in (await new_node.get("/evm/chain"))["allowed_slas"]


async def test_each_kind_of_missed_change_keeps_a_restarted_node_from_serving(
    node, chain, proxy, customer, provider, caplog, monkeypatch
):
    monkeypatch.setattr("piecework.node.app._SYNC_BEFORE_SERVING_SECS", 0)
    jobs, providers = chain.contracts.job_registry, chain.contracts.provider_registry
    job_id, counter = await customer.post(), await deploy(chain, "Counter")
    claim = await provider.claim_op(job_id)

    async def create_automation():
        async with AsyncAutomations(node.deployment) as owner:
            await owner.create(counting(counter))

    changes = {
        "feeBps() is 7": jobs.call("setFees", 7, 7),
        "allowedSla(86400) is False": jobs.call("setSlaAllowed", 24 * HOUR, False),
        "activeJobs(1) is 1": jobs.call("claim", job_id, claim.issued_at, claim.signature),
        "isListed(1) is False": providers.call("setListed", 1, False),
        "modelAllowed(1, 0) is False": providers.call("setAllowedModels", 1, [CHAT], False),
        "modelEnabled(1) is False": providers.call("setModelEnabled", CHAT, False),
        "jobCount() is 1": None,
    }
    for difference, call in changes.items():
        await node.stop()
        await (chain.curate(call) if call else create_automation())
        hide_logs(proxy)
        await node.start(rpc_url=proxy.url)
        assert await readiness(node, "index_mismatch") == 503
        assert difference in caplog.text
        proxy.heal()
        assert await readiness(node, "ready") == 200


async def test_an_index_is_kept_when_the_endpoint_has_less_history_than_it(node, chain, proxy):
    await node.stop()
    await chain.curate(chain.contracts.job_registry.call("setFees", 7, 7))
    hide_logs(proxy)
    await node.start(rpc_url=proxy.url)
    readings = proxy.count(LOGS)
    await eventually(lambda: proxy.count(LOGS) > readings)
    said = (await node.http.get("/readyz")).json()
    assert (said["reason"], said["cursor"]) == ("index_mismatch", await chain.head())
    assert "deployed_block" in said["causes"][0]["message"]

    proxy.heal()
    assert await readiness(node, "ready") == 200
    assert (await node.get("/evm/chain"))["fee_bps"] == 7


async def test_a_post_that_a_restart_missed_is_there_once_the_node_is_ready(
    node, chain, proxy, customer
):
    order = await customer.order(located=False)
    await node.stop()
    terms, registry = (*order.order.values, b"anywhere"), chain.contracts.job_registry
    await chain.curate(registry.call("post", terms, order.owner, order.signature, order.auth_sig))
    proxy.on(LOGS, answer([]), times=1)
    await node.start(rpc_url=proxy.url)
    assert await readiness(node, "ready") == 200
    assert (await node.job(order.job_id))["state"] == 0


async def test_a_new_leader_checks_the_index_that_it_takes_over(cluster, chain, proxy):  # noqa: F811
    first, second = await cluster.add(rpc_url=proxy.url), await cluster.add()
    hide_logs(proxy)
    await first.curate("job_registry", "setFees", 7, 7)
    assert (await second.get("/evm/chain"))["fee_bps"] != 7

    await first.stop()

    async def has_the_fee():
        return (await second.http.get("/evm/chain")).json().get("fee_bps") == 7

    await eventually(has_the_fee, timeout=10)
