"""What only their packages ask of the node."""

import asyncio
import signal

import pytest
import vorq

from piecework.protocol.container import box_key_of
from tests.support.commands import BIN, environment, report
from tests.support.waiting import eventually
from tests.vorq.clients import ended
from tests.vorq.workers import RATES, daemon_config, our_worker, their_worker, until_live

CEILINGS = {f"max_{name}": rate for name, rate in RATES.items()}


async def test_the_vorqd_command_serves_once_its_key_is_published_and_leaves_cleanly(
    node, model, theirs, customer, tmp_path
):
    secret = box_key_of(node.chain.wallet("provider"))
    settings = {
        "PIECEWORK_DEPLOYMENT": node.deployment_file,
        "PIECEWORK_BOX_KEY": bytes(secret).hex(),
    }
    published = await asyncio.to_thread(report, "publish-box-key", **settings)
    assert published["box_key"] == "0x" + bytes(secret.public_key).hex()
    # It exits if it is shown an order at an SLA that it does not serve.
    await node.curate("job_registry", "setSlaAllowed", 60, True)
    unquoted = await customer.post(sla_secs=60)

    log = tmp_path / "vorqd.log"
    with log.open("w") as output:
        command = (BIN / "vorqd", "--config", daemon_config(node, model, tmp_path))
        daemon = await asyncio.create_subprocess_exec(
            *command, env=environment(), stdout=output, stderr=output
        )
    try:
        await until_live(node, lambda: daemon.returncode is None)
        assert daemon.returncode is None, log.read_text()
        assert await theirs.outcome(await theirs.submit("Hello")) == "Hello"
        daemon.send_signal(signal.SIGTERM)
        assert await daemon.wait() == 0, log.read_text()
    finally:
        if daemon.returncode is None:
            daemon.kill()
            await daemon.wait()
    assert (await node.get("/evm/asks"))["asks"] == []
    assert (await node.job(unquoted))["state"] == 0


async def test_lines_that_no_provider_has_room_for_become_open_orders(
    node, model, theirs, tmp_path
):
    await node.curate("provider_registry", "setCapacityCeiling", 1, 2)
    prompts = [f"line {n}" for n in range(5)]
    lines = [{"custom_id": p, "body": {"model": "chat", "input": p}} for p in prompts]
    async with our_worker(node, model, tmp_path):
        with pytest.raises(vorq.ValidationError, match="can take 2 of the 5"):
            await theirs.sdk.batches.submit(lines)
        for line in lines:
            line["body"] |= CEILINGS
        batch = await theirs.sdk.batches.submit(lines, "1h", metadata={"run": "7"})
        results = await (await ended(batch)).results()

    assert [(each.custom_id, each.text) for each in results] == [(p, p) for p in prompts]
    assert [(await node.job(job))["designated"] for job in batch.job_ids] == [1, 1, 0, 0, 0]
    assert batch.request_counts == {"total": 5, "completed": 5, "failed": 0}


async def test_a_cancelled_batch_ends_once_its_jobs_are_cancelled_too(node, theirs):
    batch = await theirs.sdk.batches.submit([{"body": {"model": "chat", "input": "a", **CEILINGS}}])
    (job_id,) = batch.job_ids

    async def posted():
        return (await node.http.get(f"/v1/jobs/{job_id}")).is_success

    await eventually(posted, timeout=60)
    await batch.cancel()
    assert await batch.status() == "cancelling"
    await theirs.cancel(job_id)
    assert await theirs.outcomes(batch) == ["cancelled"]
    assert await batch.status() == "cancelled"


async def test_both_take_the_nodes_hints_on_a_model(node, model, theirs, tmp_path):
    schema = {"properties": {"input": {}, "temperature": {"maximum": 2}}}
    await node.restart(model_hints={"chat": {"modality": "text", "params_schema": schema}})
    async with their_worker(node, model, tmp_path, modality=None):
        with pytest.raises(vorq.ValidationError, match="'temperature' is invalid"):
            await theirs.submit({"input": "Hello", "temperature": 3})
        job_id = await theirs.submit({"input": "Hello", "temperature": 2})
        assert await theirs.outcome(job_id) == "Hello"


async def test_their_openai_transport_runs_a_response_and_lists_batches(node, provider, theirs):
    http = vorq.sealing_http_client(base_url=node.url, signer=theirs.signer)

    async def call(method, path, **body):
        answer = await asyncio.to_thread(http.request, method, path, json=body or None)
        assert answer.is_success, answer.text
        return answer.json()

    with http:
        queued = await call("POST", "/v1/responses", model="chat", input="Hi", background=True)
        await provider.answer(queued["id"], {"choices": [{"message": {"content": "Hello"}}]}, 1)
        done = await call("GET", f"/v1/responses/{queued['id']}")
        assert done["output"][0]["content"][0]["text"] == "Hello"
        assert (await call("GET", "/v1/batches"))["data"] == []


async def test_their_daemon_resumes_the_job_that_it_held_when_it_died(
    node, model, provider, theirs, tmp_path
):
    job_id = await theirs.submit("Hello")
    await provider.claim(job_id)
    async with their_worker(node, model, tmp_path):
        assert await theirs.outcome(job_id) == "Hello"


async def test_their_longest_order_is_served_on_a_chain_that_mines_by_the_clock(
    node, model, theirs, tmp_path
):
    """Their default order expires exactly on the contract's limit, by the wall's time."""
    async with their_worker(node, model, tmp_path):
        await node.chain.rpc.call("evm_setIntervalMining", 1)
        assert await theirs.outcome(await theirs.submit("Hello")) == "Hello"
        await node.chain.rpc.call("evm_setIntervalMining", 0)
        await node.chain.automine(True)
