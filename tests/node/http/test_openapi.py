"""Requests that schemathesis makes up from our OpenAPI document, valid and not."""

import asyncio
import json
import xml.etree.ElementTree as ET

import pytest

from tests.support.commands import BIN, environment
from tests.support.node import ok


def config(fixed):
    return "".join(
        f'[[operations]]\ninclude-name = "{route}"\nparameters.{name} = {json.dumps(value)}\n'
        for route, (name, value) in fixed.items()
    )


@pytest.mark.timeout(600)
async def test_no_request_gets_a_server_error_or_an_answer_that_the_document_lacks(
    node, provider, customer, tmp_path
):
    job_id = await customer.post()
    await provider.claim(job_id)
    await provider.settle(job_id)
    file_id = ok(await provider.upload("batch", b"{}"))["id"]
    batch = {"input_file_id": file_id, "endpoint": "/v1/responses", "completion_window": "1h"}
    batch_id = ok(await provider.request("POST", "/v1/batches", json=batch))["id"]
    await customer.post(designated=0)
    token = ok(await node.http.post("/auth/session", json=await provider.login_request()))["token"]
    fixed = {
        # A poll that is told to wait would hold the run for a minute.
        "GET /evm/jobs": ("wait_secs", 0),
        # Ids that exist, which it cannot guess. The routes beside these get made-up ones.
        "GET /evm/jobs/{job_id}": ("job_id", job_id),
        "GET /v1/jobs/{job_id}/receipt": ("job_id", job_id),
        "GET /v1/files/{file_id}": ("file_id", file_id),
        "GET /v1/batches/{batch_id}": ("batch_id", batch_id),
    }
    (tmp_path / "schemathesis.toml").write_text(config(fixed))

    process = await asyncio.create_subprocess_exec(
        *(BIN / "schemathesis", "run", f"{node.url}/openapi.json", "--url", node.url),
        *("--header", f"Authorization: Bearer {token}", "--max-redirects", "0"),
        *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
        *("--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1"),
        *("--generation-database", "none", "--suppress-health-check", "all"),
        *("--request-timeout", "120", "--report-junit-path", "report.xml", "--no-color"),
        cwd=tmp_path,
        env=environment(NO_PROXY="*", no_proxy="*"),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    assert process.returncode == 0, output.decode()

    paths = (await node.get("/openapi.json"))["paths"]
    documented = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    cases = ET.parse(tmp_path / "report.xml").iter("testcase")
    assert {case.get("name") for case in cases if case.find("skipped") is None} == documented
