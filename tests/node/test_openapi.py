"""Requests that schemathesis makes up from our OpenAPI document, valid and not."""

import asyncio
import xml.etree.ElementTree as ET

import pytest

from tests.support.commands import BIN, environment
from tests.support.node import ok

# A poll that is told to wait would hold the run for a minute.
CONFIG = """
[[operations]]
include-name = "GET /evm/jobs"
parameters = { wait_secs = 0 }
"""


@pytest.mark.timeout(600)
async def test_no_request_gets_a_server_error_or_an_answer_that_the_document_lacks(
    node, provider, customer, tmp_path
):
    await provider.claim(await customer.post())
    await customer.post(designated=0)
    token = ok(await node.http.post("/auth/session", json=await provider.login_request()))["token"]
    (tmp_path / "schemathesis.toml").write_text(CONFIG)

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
