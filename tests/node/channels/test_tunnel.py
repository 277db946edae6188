"""The tunnel between clients and workers that cannot listen."""

import asyncio

from tests.node.channels.conftest import connect_worker


async def open_session(http, node, control):
    """Return a client's socket and the worker's."""
    client = asyncio.ensure_future(http.ws_connect(f"{node.url}/v1/providers/1/sessions"))
    worker = await http.ws_connect(f"{node.url}/v1/tunnel/{(await control.receive_bytes()).hex()}")
    return await client, worker


async def test_records_pass_both_ways_unchanged_until_one_end_leaves(node, http):
    client, worker = await open_session(http, node, await connect_worker(http, node))
    for source, target in ((client, worker), (worker, client)):
        for record in (b"one", b"", bytes(60_000)):
            await source.send_bytes(record)
            assert await target.receive_bytes() == record

    await client.close()
    assert (await worker.receive()).extra == "the other end has left"
