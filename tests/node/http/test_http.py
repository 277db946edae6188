"""Sessions, files, limits, and the shape that every answer has."""

import json
import re
import secrets
import time
from pathlib import Path

import pytest
from sqlalchemy import select

from piecework.node.auth import credentials, tables
from piecework.node.blobs.blob_queries import UNREFERENCED_SECS
from piecework.node.http import codec
from piecework.protocol.ids import cid_of
from piecework.protocol.wire.base import MAX_INLINE_BYTES
from tests.support.node import DAY, HOUR, ok, refusal_of

SEALED = b"\x01" + b"x" * 200


async def log_in(node, request):
    return await node.http.post("/auth/session", json=request)


async def is_live(node, token):
    response = await node.http.get("/v1/files/none", headers={"authorization": f"Bearer {token}"})
    return {404: True, 401: False}[response.status_code]


async def test_a_nonce_is_spent_by_its_first_use_good_or_bad(node, customer):
    good = await customer.login_request()
    grant = ok(await log_in(node, good))
    assert set(grant) == {"token", "expires_at"}
    assert grant["token"].startswith("vorq_sess_")
    assert (await log_in(node, good)).json()["error"]["param"] == "nonce"

    second = await customer.login_request()
    wrong = await log_in(node, second | {"signature": good["signature"]})
    assert refusal_of(wrong) == (401, "invalid_signature")
    assert (await log_in(node, second)).json()["error"]["param"] == "nonce"


async def test_a_nonce_serves_only_the_address_that_asked_for_it(node, customer):
    nonce = (await node.get("/auth/nonce", address="0x" + "11" * 20))["nonce"]
    signature = "0x" + customer.wallet.sign(customer.domains.session(customer.address, nonce)).hex()
    request = {"address": customer.address, "nonce": nonce, "signature": signature}
    assert refusal_of(await log_in(node, request)) == (401, "invalid_signature")


async def test_only_an_operator_gets_a_provider_session(node, customer, provider):
    assert ok(await log_in(node, await provider.login_request()))["provider_id"] == 1
    refused = await log_in(node, await customer.login_request("provider"))
    assert refusal_of(refused) == (403, "not_registered")


async def test_the_thirty_third_session_evicts_the_oldest(node, customer):
    async def new_token():
        return ok(await log_in(node, await customer.login_request()))["token"]

    tokens = [await new_token() for _ in range(32)]
    assert await is_live(node, tokens[0])
    await new_token()
    assert [await is_live(node, token) for token in tokens[:2]] == [False, True]


async def test_a_session_outlives_a_restart_but_not_its_day(node, customer, monkeypatch):
    token = ok(await log_in(node, await customer.login_request()))["token"]
    await node.restart()
    rows = select(tables.credentials)
    stored = await node.database.read(lambda db: db.execute(rows).all())
    assert stored
    assert token not in repr(stored)
    started = time.time_ns()
    for seconds, live in ((DAY - 60, True), (DAY, False)):
        monkeypatch.setattr(credentials.time, "time_ns", lambda s=seconds: started + s * 10**9)
        assert await is_live(node, token) is live


async def test_a_nonce_is_not_a_session_and_public_routes_ignore_both(node, customer):
    nonce = (await customer.login_request())["nonce"]
    assert not await is_live(node, nonce)
    ok(await node.http.get("/evm/jobs", headers={"authorization": "Bearer nonsense"}))


async def test_an_upload_serves_as_a_container_for_its_uploader_alone(node, customer):
    stranger = await node.new_customer()
    file = ok(await customer.upload("input", SEALED))
    assert (file["bytes"], file["vorq"]) == (len(SEALED), {"cid": cid_of(SEALED), "lines": 0})
    assert (await customer.request("GET", f"/v1/files/{file['id']}/content")).content == SEALED
    for path in (f"/v1/files/{file['id']}", f"/v1/files/{file['id']}/content"):
        assert (await stranger.request("GET", path)).status_code == 404

    by_cid = {"container": None, "container_cid": file["vorq"]["cid"]}
    theirs = await stranger.submit(await stranger.order(sealed=SEALED), **by_cid)
    assert refusal_of(theirs) == (400, "unknown_container")
    mismatched = await customer.submit(await customer.order(located=False), **by_cid)
    assert refusal_of(mismatched) == (400, "commitment_mismatch")
    assert (await customer.submit(await customer.order(sealed=SEALED), **by_cid)).status_code == 201


async def test_an_upload_serves_as_a_result(node, customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    cid = ok(await provider.upload("result", b"large"))["vorq"]["cid"]
    settle = await provider.settle_op(job_id, b"large")
    ok(await provider.send(settle.model_copy(update={"result": None, "result_cid": cid})))
    assert (await node.job(job_id))["result_cid"] == cid


async def test_a_bad_upload_is_refused_with_its_cause(node, customer):
    await node.restart(max_file_bytes=1000)
    assert refusal_of(await customer.upload("fine-tune", SEALED)) == (400, "invalid_purpose")
    assert refusal_of(await customer.upload("result", b"")) == (400, "empty_file")
    assert refusal_of(await customer.upload("input", b"\x02" * 200)) == (400, "bad_container")
    ok(await customer.upload("result", b"x" * 1000))
    for size in (1001, 5_000_000):
        assert refusal_of(await customer.upload("result", b"x" * size)) == (413, "file_too_large")
    for content_type in ("application/json", "multipart/form-data; boundary=x"):
        headers = customer._headers | {"content-type": content_type}
        assert (await node.http.post("/v1/files", headers=headers, content="{}")).status_code == 400


async def test_a_blob_is_kept_while_a_job_names_it_and_for_the_retention(node, customer):
    async def held_after(seconds):
        await node.collect_blobs(int(time.time()) + seconds)
        return [(await node.http.get(f"/ipfs/{cid}")).is_success for cid in cids]

    await node.restart(unpaid_retention_days=100)
    cids = [ok(await customer.upload("result", b"orphan"))["vorq"]["cid"], cid_of(SEALED)]
    await customer.post(sealed=SEALED, sla_secs=DAY)
    ok(await customer.upload("input", SEALED))
    assert await held_after(UNREFERENCED_SECS - 30) == [True, True]
    assert await held_after(UNREFERENCED_SECS + 1) == [False, True]
    await node.chain.advance(2 * HOUR)
    assert await held_after(32 * DAY - 30) == [False, True]
    assert await held_after(32 * DAY + 1) == [False, False]


async def test_the_largest_inline_container_fits_the_body_limit(node, customer):
    sealed = b"\x01" + secrets.token_bytes(MAX_INLINE_BYTES - 1)
    await customer.post(sealed=sealed)
    assert (await node.http.get(f"/ipfs/{cid_of(sealed)}")).content == sealed


@pytest.mark.parametrize(
    ("path", "limit"),
    [("/v1/jobs", 20 * 2**20), (f"/v1/jobs/0x{'00' * 32}/cancel", 8192), ("/auth/session", 2**20)],
    ids=["submit", "cancel", "elsewhere"],
)
async def test_a_body_past_its_limit_is_refused_declared_or_not(node, path, limit):
    async def undeclared():
        yield b" " * (limit + 1)

    assert (await node.http.post(path, content=b"{}".ljust(limit))).status_code == 400
    for content in (b" " * (limit + 1), undeclared()):
        assert refusal_of(await node.http.post(path, content=content)) == (413, "body_too_large")


async def test_the_session_is_checked_before_the_body(node):
    response = await node.http.post("/evm/ops", content=b"x" * 21 * 2**20)
    assert refusal_of(response) == (401, "invalid_session")


async def test_every_refusal_has_the_envelope_and_its_headers(node):
    for method, path, content, status in [
        ("GET", "/nowhere", None, 404),
        ("GET", "/v1/jobs/", None, 404),
        ("DELETE", "/v1/jobs", None, 405),
        ("GET", "/v1/jobs/0x12", None, 400),
        ("GET", f"/v1/jobs/0x{'00' * 32}", None, 404),
        ("GET", "/v1/models/none", None, 404),
        ("GET", "/evm/providers/9", None, 404),
        ("GET", "/evm/jobs?limit=1001", None, 400),
        ("GET", "/evm/jobs?min_rate_in=0.0000001", None, 400),
        ("GET", "/auth/nonce", None, 400),
        ("GET", "/ipfs/..%2Fnode.db", None, 404),
        ("GET", "/v1/batches", None, 401),
        ("POST", "/v1/jobs", b"\xff", 400),
        ("POST", "/v1/jobs", b"[]", 400),
        ("POST", "/v1/jobs", b'{"a":' * 5000, 400),
        ("POST", "/evm/ops/many", b'{"ops": []}', 400),
    ]:
        response = await node.http.request(method, path, content=content)
        assert response.status_code == status, path
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
        assert response.headers["x-vorq-retryable"] == "false"
        assert response.headers["x-request-id"]


async def test_a_page_that_is_cut_short_says_where_to_go_on(node, customer, monkeypatch):
    job_ids = [await customer.post() for _ in range(4)]
    whole = await node.http.get("/evm/jobs")
    assert whole.headers["x-vorq-page-truncated"] == "false"

    monkeypatch.setattr(codec, "MAX_PAGE_BYTES", len(whole.content) * 5 // 8)
    cut = await node.http.get("/evm/jobs", params={"offset": 1})
    assert [job["job_id"] for job in cut.json()["jobs"]] == job_ids[1:3]
    assert (cut.headers["x-vorq-page-truncated"], cut.headers["x-vorq-next-offset"]) == (
        "true",
        "3",
    )


async def test_the_openapi_document_is_whole_and_the_manual_names_each_route(node):
    document = await node.get("/openapi.json")
    referenced = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert {"Submission", "SettleOp", "Receipt"} <= referenced
    assert referenced <= document["components"]["schemas"].keys()
    assert (await node.http.get("/docs")).status_code == 200

    def shape(text):
        return re.sub(r"{\w+}", "{}", text)

    manual = shape((Path(__file__).parents[3] / "docs" / "reference" / "routes.md").read_text())
    assert [path for path in document["paths"] if shape(path) not in manual] == []
