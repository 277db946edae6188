"""The key that open orders are sealed to, and who is given a task's key."""

import base64
import json
import time

import pytest
from nacl.public import PrivateKey

from piecework.node.db.database import StoreError
from piecework.node.key_escrow.keys import RETIRED_SECS, Ring, read_ring, renew_file
from piecework.protocol import container
from piecework.protocol.ids import keccak
from piecework.protocol.wire.escrow import KeyEvidence, ReleaseRequest
from tests.client.clock import jump
from tests.support.node import DAY, ok, refusal_of, wire

REGISTRY = "0x" + "11" * 20
ASKER = PrivateKey(b"\x05" * 32)


async def sealed_to_the_node(node, owner):
    key = bytes.fromhex((await node.get("/key"))["escrow_public_key"])
    return container.seal_container(b"the task", owner.address, key)


async def release(signer, job_id, sealed, *, age=0, key=bytes(ASKER.public_key), **changes):
    terms = {
        "job_id": job_id,
        "seed_wrap": container.wrap_of(sealed),
        "ct_hash": keccak(sealed[container.HEADER_SIZE :]),
        "response_pubkey": key,
        "issued_at": await signer.node.chain.now() - age,
    }
    signature = signer.wallet.sign(signer.domains.release(*terms.values()))
    body = wire(ReleaseRequest(**terms, signature=signature)) | changes
    return await signer.node.http.post("/release", json=body)


def opened(sealed, response):
    dek = container.unseal(ASKER, base64.b64decode(ok(response)["dek_sealed"]))
    return container.decrypt_container(sealed, dek)


async def test_a_key_is_released_to_the_claimant_alone_and_only_during_its_claim(
    node, customer, provider
):
    rival, sealed = await node.new_provider(), await sealed_to_the_node(node, customer)
    assert refusal_of(await release(provider, "0x" + "ab" * 32, sealed)) == (404, "no_claim")
    job_id = await customer.post(sealed=sealed, designated=0)
    assert refusal_of(await release(provider, job_id, sealed)) == (409, "not_claimed")

    await provider.claim(job_id)
    assert opened(sealed, await release(provider, job_id, sealed)) == b"the task"
    for stranger in (rival, customer):
        assert refusal_of(await release(stranger, job_id, sealed)) == (403, "wrong_wallet")
    unsigned = await release(provider, job_id, sealed, signature="0x" + "00" * 65)
    assert refusal_of(unsigned) == (403, "wrong_wallet")
    redirected = await release(provider, job_id, sealed, response_pubkey="09" * 32)
    assert refusal_of(redirected) == (403, "wrong_wallet")

    await provider.settle(job_id)
    assert refusal_of(await release(provider, job_id, sealed)) == (409, "not_claimed")


async def test_a_claim_opens_no_other_owners_task(node, customer, provider):
    victims, copier = await sealed_to_the_node(node, customer), await node.new_customer()
    own = await copier.post(sealed=await sealed_to_the_node(node, copier), designated=0)
    copied = await copier.post(sealed=victims, designated=0)
    for job_id in (own, copied):
        await provider.claim(job_id)

    assert refusal_of(await release(provider, own, victims)) == (400, "wrap_mismatch")
    with pytest.raises(container.SealError, match="another owner's job"):
        opened(victims, await release(provider, copied, victims))


async def test_each_error_in_a_release_has_its_code(node, customer, provider):
    sealed = await sealed_to_the_node(node, customer)
    foreign = container.seal_container(b"task", customer.address, bytes(ASKER.public_key))
    job_id, elsewhere = [await customer.post(sealed=s, designated=0) for s in (sealed, foreign)]
    for each in (job_id, elsewhere):
        await provider.claim(each)

    assert refusal_of(await release(provider, elsewhere, foreign)) == (400, "unseal_failed")
    for fault in ({"seed_wrap": "AAAA"}, {"seed_wrap": "?"}, {"ct_hash": "0x12"}):
        assert refusal_of(await release(provider, job_id, sealed, **fault)) == (
            400,
            "bad_container",
        )
    unusable = await release(provider, job_id, sealed, key=bytes(32))
    assert (unusable.status_code, unusable.json()["error"]["param"]) == (400, "response_pubkey")
    assert (await release(provider, job_id, sealed, padding="x" * 2048)).status_code == 413
    for age in (700, -700):
        stale = await release(provider, job_id, sealed, age=age)
        assert refusal_of(stale) == (400, "stale_issued_at")
    ok(await release(provider, job_id, sealed, age=500))

    await jump(node, 2000)
    for clock in (await node.chain.now(), int(time.time())):
        ok(await release(provider, job_id, sealed, age=await node.chain.now() - clock))


async def test_the_chain_decides_even_when_the_index_knows_otherwise(
    node, customer, provider, monkeypatch
):
    sealed = await sealed_to_the_node(node, customer)
    job_id, successor = await customer.post(sealed=sealed, designated=0), await node.new_customer()
    await provider.claim(job_id)

    async def ignore(*_):
        pass

    monkeypatch.setattr(node.leader.index_writer, "apply", ignore)
    registry = node.chain.contracts.provider_registry
    await node.chain.curate(registry.call("setOperator", provider.id, successor.address))
    assert node.catalog.providers[provider.id].operator == provider.address
    assert refusal_of(await release(provider, job_id, sealed)) == (403, "wrong_wallet")
    assert opened(sealed, await release(successor, job_id, sealed)) == b"the task"


async def test_a_node_without_escrow_holds_no_key_and_offers_only_designated_jobs(
    node, customer, provider
):
    (node.folder / "escrow-keys.json").unlink(missing_ok=True)
    await node.restart(escrow=False)
    assert not (node.folder / "escrow-keys.json").exists()
    for response in (await node.http.get("/key"), await node.http.post("/release", json={})):
        assert refusal_of(response) == (403, "escrow_unavailable")
    await customer.post(designated=0)
    designated = await customer.post()
    assert [job["job_id"] for job in (await provider.poll())["jobs"]] == [designated]


def test_the_evidence_has_the_published_value():
    report_data = KeyEvidence.of(b"\x44" * 32).report_data
    assert report_data == "2269735436bcc8c1e3c510d98839360572106793843882facad2b69bc99ea9ab"


def keys_at(path, now, chain_id=1):
    """As a node that starts at that moment has them."""
    ring = read_ring(path, Ring(chain_id=chain_id, job_registry=REGISTRY, keys=[]))
    return renew_file(path, ring, now, 30 * DAY)


def test_a_key_outlives_restarts_and_its_retirement_by_51_hours(tmp_path):
    path, start = tmp_path / "keys.json", 1_000
    first = keys_at(path, start).public_key
    wrap = container.seal(first, b"seed")
    assert path.stat().st_mode & 0o777 == 0o600
    assert keys_at(path, start + 30 * DAY - 1).public_key == first

    retired_at = start + 30 * DAY
    second = keys_at(path, retired_at).public_key
    assert second != first
    assert RETIRED_SECS == 51 * 3600
    assert keys_at(path, retired_at + RETIRED_SECS).unwrap(wrap) == b"seed"
    later = keys_at(path, retired_at + RETIRED_SECS + 1)
    assert (later.unwrap(wrap), later.public_key) == (None, second)
    assert len(json.loads(path.read_text())["keys"]) == 1


def test_a_key_file_that_cannot_be_used_is_rejected_and_left_as_it_is(tmp_path):
    path = tmp_path / "keys.json"
    keys_at(path, 1)
    good = path.read_text()
    with pytest.raises(StoreError, match="on chain 1, not"):
        keys_at(path, 2, chain_id=2)
    for text, reason in ((good.replace('"format":1', '"format":2'), "newer"), (good[:-9], "read")):
        path.write_text(text)
        with pytest.raises(StoreError, match=reason):
            keys_at(path, 2)
        assert path.read_text() == text
