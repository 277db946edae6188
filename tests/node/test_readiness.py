"""What `/readyz` and `/servingz` say of the problems that the node's parts report."""

from piecework.node.health import HealthProblem
from tests.node.cluster.test_cluster import cluster, until_reason  # noqa: F401
from tests.support.node import ok

FULL = HealthProblem("storage_full", "The blob store is full. Raise its limit.")
STUCK = HealthProblem("sender_stuck", "A transaction is stuck. Raise the fee cap.")


async def probe(node, path):
    response = await node.http.get(path)
    return response.status_code, [HealthProblem(**cause) for cause in response.json()["causes"]]


async def test_a_node_with_problems_is_not_ready_and_still_serves_and_settles(
    node, customer, provider
):
    job_id = await customer.post()
    await provider.claim(job_id)
    problems = [FULL, STUCK]
    node.health.watch(lambda: problems)

    assert await probe(node, "/readyz") == (503, [FULL, STUCK])
    assert await probe(node, "/servingz") == (200, [FULL, STUCK])
    await provider.settle(job_id, b"result")
    assert ok(await node.http.get(f"/evm/jobs/{job_id}"))["state"] == 2

    problems.clear()
    assert await probe(node, "/readyz") == (200, [])


async def test_every_process_names_the_leaders_problems_beside_its_own(cluster):  # noqa: F811
    leader, other = await cluster.pair()
    leader.health.watch(lambda: [STUCK])
    await until_reason(other, STUCK.code)
    other.health.watch(lambda: [FULL, STUCK])

    assert await probe(other, "/readyz") == (503, [FULL, STUCK])
    assert await probe(other, "/servingz") == (200, [FULL, STUCK])
    assert await probe(leader, "/readyz") == (503, [STUCK])
