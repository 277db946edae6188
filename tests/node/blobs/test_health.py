"""The node is not ready while its store is full, fails or hangs, and serves all the same."""

import pytest

from tests.support.node import ok
from tests.support.waiting import eventually

K = 1024


@pytest.fixture(autouse=True)
def _probes_often(monkeypatch):
    monkeypatch.setattr("piecework.node.blobs.health.PROBE_EVERY_SECS", 0.05)


async def until(node, reason):
    async def says_so():
        response = await node.http.get("/readyz")
        return (response.is_success, response.json()["reason"]) == (reason == "ready", reason)

    await eventually(says_so)
    ok(await node.http.get("/servingz"))


@pytest.mark.parametrize("limit", [{"max_stored_bytes": 2 * K}, {"min_free_disk_bytes": 2**60}])
async def test_a_full_store_is_not_ready_and_still_takes_a_settle(node, customer, provider, limit):
    await provider.claim(job_id := await customer.post(sealed=b"\x01" * (K + 1)))
    await node.restart(max_stored_bytes=2 * K + 1)
    await until(node, "ready")
    await node.restart(**limit)
    await until(node, "storage_full")
    await provider.settle(job_id)


async def test_a_store_that_is_full_of_unpaid_blobs_is_ready_once_they_can_go(node, customer):
    job_id = await customer.post()
    await node.restart(max_stored_bytes=K)
    await until(node, "storage_full")
    ok(await customer.cancel(job_id))
    await until(node, "ready")


async def test_a_bucket_that_hangs_or_takes_no_write_is_not_ready_until_it_heals(
    node, s3, customer, monkeypatch
):
    monkeypatch.setattr("piecework.node.blobs.store.s3.FAIL_FAST_SECS", 0)
    await node.restart(blobs=s3.new_bucket(), adopt_blobs=True, s3_timeout_secs=2)
    s3.fail(None)
    await until(node, "storage_unavailable")
    s3.heal()
    await until(node, "ready")

    s3.fail("403 Forbidden", when=lambda request: request.startswith("PUT"))
    assert (await customer.upload("result", b"over the quota")).status_code == 503
    await until(node, "storage_unavailable")
    s3.heal()
    await until(node, "ready")


async def test_a_folder_that_is_gone_is_not_ready_until_it_is_back(node):
    (marker := node.folder / "blobs" / "store.json").rename(away := node.folder / "away")
    await until(node, "storage_unavailable")
    away.rename(marker)
    await until(node, "ready")
