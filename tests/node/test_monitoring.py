"""What a node shows on its metrics port and in its log."""

import asyncio
import json

from tests.runtime.scraping import Port, coin_of, watching
from tests.support.commands import free_port, serving
from tests.support.proxy import API_KEY


async def test_the_metrics_agree_with_the_chain(node, chain, customer):
    key = chain.wallet("relayer").address
    before = await coin_of(chain, key)
    await node.http.get(f"/evm/jobs/{await customer.post()}")
    await node.http.get("/no/such/page")
    async with watching(node.metrics) as port:
        seen = await port.shows("queued_operations", 0)

    (sent,) = (await chain.rpc.call("eth_getBlockByNumber", "latest", False))["transactions"]
    receipt, after = (
        await chain.rpc.call("eth_getTransactionReceipt", sent),
        await coin_of(chain, key),
    )
    assert seen[f"gas_used_total {key}"] == int(receipt["gasUsed"], 16)
    assert seen[f"coin_spent_wei_total {key}"] == float(before - after)
    assert seen[f"coin_balance_wei {key}"] == float(after)
    assert seen["indexed_block"] == int(receipt["blockNumber"], 16)
    assert seen["operations_total post landed"] == seen["leader"] == seen["ready"] == 1
    assert seen["http_answers_total POST /v1/jobs 201"] == 1
    assert seen["http_answers_total GET /evm/jobs/{job_id} 200"] == 1
    assert seen["http_answers_total other 404"] == 1
    assert seen["blob_bytes all"] > 0
    assert (await node.http.get("/metrics")).status_code == 404


async def test_the_command_logs_json_and_shows_an_outage_without_its_url(chain, proxy, tmp_path):
    chain.deployment.save(tmp_path / "deployment.json")
    number, log = free_port(), tmp_path / "node.log"
    command = serving(
        *("node", "--dir", tmp_path, "--port", 0, "--metrics-port", number),
        ready="The node is at",
        log=log,
        PIECEWORK_RPC_URL=proxy.url,
        PIECEWORK_LOG_FORMAT="json",
        PIECEWORK_LOG_LEVEL="debug",
    )
    process = await asyncio.to_thread(command.__enter__)
    try:
        await (port := Port(number)).turns("ready")
        proxy.down = True
        await port.turns("chain_unreachable")
        page, seen = (await port.get("/metrics")).text, await port.scrape()
    finally:
        await asyncio.to_thread(command.__exit__, None, None, None)

    assert process.returncode == 0
    assert seen["rpc_failures_total 1"] > 0
    assert not any(name.startswith("coin_balance") for name in seen)
    assert "warning" in {json.loads(line)["level"] for line in log.read_text().splitlines()}
    assert API_KEY not in page + log.read_text()
