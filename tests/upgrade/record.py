"""Uses every part of a release, stops it in the middle of its work, and keeps what it has stored.

    PYTHONPATH=RELEASE/src:RELEASE python tests/upgrade/record.py tests/upgrade/VERSION

RELEASE is a built checkout of that version, whose test support this borrows, so the imports must
follow its layout. The keys in the result are good for its own development chain alone.
"""

import asyncio

import httpx
from recording import main, node_on_a_new_chain

from piecework import AsyncAutomations
from piecework.gateway.server import open_gateway
from piecework.keeper import Keeper
from piecework.node.settings import NodeSettings
from piecework.ops.backup import back_up
from piecework.protocol.wire.base import MAX_SMALL_BLOB_BYTES
from piecework.runtime.http.server import listen, url_of
from piecework.worker.state import SavedJob, StateFolder
from tests.client.batch.files import Desk, lines
from tests.node.batches.test_batches import Batch, jobs_on_chain, orders
from tests.node.key_escrow.test_key_escrow import sealed_to_the_node
from tests.support.node import DAY, Customer, ScriptedProvider, ok
from tests.support.waiting import eventually

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100}


async def use_the_batch_runner_and_the_gateway(node, folder):
    desk = Desk(node, folder)
    desk.write(*lines(2))
    async with desk.serving(), open_gateway(node.deployment, folder / "gateway", {}) as gateway:
        await desk.run()
        with listen("127.0.0.1", 0) as listener:
            stop = asyncio.Event()
            headers = {"authorization": f"Bearer {gateway.token}", "idempotency-key": "first"}
            url = f"{url_of(listener)}/v1/chat/completions"
            serving = asyncio.create_task(gateway.serve(listener, stop))
            async with httpx.AsyncClient(trust_env=False) as http:
                answer = ok(await http.post(url, json=CHAT, headers=headers))
            stop.set()
            await serving
        spent = gateway.limit.records.spent()
    (folder / node.chain.wallet("provider").address).rename(folder / "worker")
    return {"request": CHAT, "headers": headers, "answer": answer, "spent": spent}


async def use_the_keeper(node, folder):
    """An automation that runs each hour has run once."""
    call = {"to": node.deployment.contracts.usdc, "function": "totalSupply()"}
    job = {"name": "hourly", "duration": "30d", "reward": "0.05", "calls": [call]}
    keeper = Keeper(node.deployment, node.chain.wallet("keeper"), folder / "keeper")
    running = asyncio.create_task(keeper.run())
    async with AsyncAutomations(node.deployment) as owner:
        await owner.create(job | {"runs": 3, "every": "1h"})

    async def has_run():
        await node.sync()
        return (await node.get("/v1/automations/1"))["runs"]

    await eventually(has_run)
    keeper.stop()
    await running


async def use_the_node(node, folder):
    chain = node.chain
    customer, payer = Customer(node, chain.wallet("client")), await node.new_customer()
    provider = ScriptedProvider(node, chain.wallet("provider"))
    await chain.advance(2)
    await provider.open_shop()

    earlier = len((await node.get("/evm/jobs"))["jobs"])
    ended = await orders(customer, 2)
    done = await Batch.of(customer, ended, metadata={"run": "7"})
    await jobs_on_chain(node, earlier + 2)
    for line in ended:
        await provider.claim(line.job_id)
    large = await provider.settle(ended[0].job_id, b"large\n" * (MAX_SMALL_BLOB_BYTES // 6 + 1))
    await provider.fail(ended[1].job_id, fail_code="invalid_input")
    finished, *_ = await done.finished()

    sealed = await sealed_to_the_node(node, customer)
    escrowed = await customer.post(sealed=sealed, designated=0, sla_secs=DAY)
    computed = await customer.post(sla_secs=DAY)
    for job_id in (escrowed, computed):
        await provider.claim(job_id)
    state = StateFolder(folder / "worker", chain.deployment.chain_id, provider.domains.job_registry)
    await state.jobs.save(computed, SavedJob(result=b'{"saved": 1}', completion_tok=7))
    state.close()

    # A batch that has room for its first two lines alone.
    await node.restart(max_open_orders=2)
    waiting = await orders(payer, 3)
    unfinished = await Batch.of(payer, waiting)
    await jobs_on_chain(node, earlier + 6)

    paths = [
        *("/evm/jobs", "/evm/providers/1", f"/evm/jobs/summary?owner={customer.address}", "/key"),
        *("/v1/automations/1", "/v1/automations/1/runs"),
        *(f"/v1/batches/{done.id}", f"/v1/files/{finished['output_file_id']}"),
    ]
    answers = {path: ok(await customer.request("GET", path)) for path in paths}
    cids = [job["task_cid"] for job in answers["/evm/jobs"]["jobs"]] + [large["result_cid"]]

    # One operation is signed and in no mempool, and its caller has been told 504.
    await node.restart(max_open_orders=2, receipt_timeout_secs=1)
    await chain.automine(False)
    queued = await customer.order()
    assert (await customer.submit(queued)).status_code == 504
    await node.stop()
    await chain.rpc.call("anvil_dropAllTransactions")

    return {
        "answers": answers,
        "cids": cids,
        "sessions": {"customer": customer._headers, "payer": payer._headers},
        "escrowed": {"job_id": escrowed, "container": sealed.hex()},
        "computed": computed,
        "queued": queued.job_id,
        "unfinished": {"id": unfinished.id, "job_ids": [line.job_id for line in waiting]},
        "chain_time": await chain.now(),
    }


async def record(folder):
    async with node_on_a_new_chain(folder) as node:
        facts = {"gateway": await use_the_batch_runner_and_the_gateway(node, folder)}
        await use_the_keeper(node, folder)
        facts |= await use_the_node(node, folder)
    back_up(NodeSettings(), folder / "node", folder / "backup", lambda count: None)
    return facts


if __name__ == "__main__":
    main(record)
