"""A client uploads again the containers that a node has lost, and pays for no other job."""

import asyncio
import shutil

import pytest

from piecework import State
from piecework.protocol.wire.base import MAX_SMALL_BLOB_BYTES
from tests.client.batch.files import line

TEXTS = ["small", "x" * MAX_SMALL_BLOB_BYTES]
# It also sets how soon a waiting client looks for its container.
PATIENCE = 20


async def lose_every_payload(node):
    """As a restore from a backup that is older than the jobs."""
    await node.stop()
    shutil.rmtree(node.folder)
    await node.start()


async def test_a_batch_uploads_its_containers_again_and_finishes(desk, provider):
    await provider.poll()
    desk.write(*(line(f"id-{n}", text) for n, text in enumerate(TEXTS)))
    running = asyncio.create_task(desk.run(client={"patience": PATIENCE}))
    await desk.until(open=2)
    await lose_every_payload(desk.node)
    async with desk.serving():
        await asyncio.wait_for(running, 60)
    assert desk.answers() == [text.upper() for text in TEXTS]
    assert [job.state for job in await desk.jobs()] == [State.SETTLED] * 2


async def test_a_resumed_batch_uploads_them_from_its_state(desk, provider, monkeypatch):
    await provider.poll()
    desk.write(line("a", "small"))
    running = asyncio.create_task(desk.run())
    await desk.until(open=1)
    with monkeypatch.context() as killed:
        killed.setattr("piecework.client.batch.context.BatchContext.cancel_jobs", None)
        running.cancel()
        with pytest.raises(TypeError):
            await running
    await lose_every_payload(desk.node)
    async with desk.serving():
        await asyncio.wait_for(desk.run(), 60)
    assert (desk.answers(), len(await desk.jobs())) == (["SMALL"], 1)


async def test_a_client_that_waits_for_its_job_uploads_the_container_again(desk, provider):
    await provider.poll()
    async with desk.client(patience=PATIENCE) as client:
        submitted = await client.submit("chat", {"messages": [{"role": "user", "content": "hi"}]})
        await lose_every_payload(desk.node)
        async with desk.serving():
            assert (await client.result(submitted.job_id, timeout=60)).text == "HI"
