"""Kills a release's batch runner and worker in the middle of a batch, and keeps what they stored.

    PYTHONPATH=RELEASE/src:RELEASE python tests/upgrade/record_batch.py tests/upgrade/VERSION-batch

As in `record.py`, RELEASE is a built checkout, and the imports must follow its layout.
"""

import asyncio
import os
import shutil
import sys

from recording import main, node_on_a_new_chain

from tests.client.batch.files import Desk, lines
from tests.support.waiting import eventually

RUN_BATCH = "import sys, piecework; piecework.Client().run_batch(*sys.argv[1:])"


async def interrupt_a_batch(node, folder):
    """Of four lines, one is collected, two are with the model, and one waits for a slot."""
    desk, in_use = Desk(node, folder), folder / node.chain.wallet("provider").address
    settings = os.environ | {"PIECEWORK_DEPLOYMENT": str(node.deployment_file)}
    async with desk.serving(slots=2):
        desk.write(*lines(1))
        await desk.run()
        desk.write(*lines(4))
        desk.release.clear()
        runner = await asyncio.create_subprocess_exec(
            sys.executable, "-c", RUN_BATCH, desk.file, desk.output, env=settings
        )
        await desk.until(settled=1, claimed=2, open=1)
        await eventually(lambda: len(desk.prompts) == 3, timeout=60)
        runner.kill()
        await runner.wait()
        # A kill leaves the worker's folder as it is now. With no node, its stop changes no job.
        shutil.copytree(in_use, folder / "worker")
        await node.stop()
    shutil.rmtree(in_use)


async def record(folder):
    os.environ["PIECEWORK_WORKER_DRAIN_SECS"] = "0"  # With no node, nothing could finish.
    async with node_on_a_new_chain(folder) as node:
        await interrupt_a_batch(node, folder)
        return {"chain_time": await node.chain.now()}


if __name__ == "__main__":
    main(record)
