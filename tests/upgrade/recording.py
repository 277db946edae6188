"""What the recording scripts share. Like them, it runs on a release's code and test support."""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from saved import pack

from piecework.chain.rpc.client import Rpc
from piecework.devnet.chain import dev_chain
from tests.support.chain import Chain
from tests.support.node import NodeUnderTest


@asynccontextmanager
async def node_on_a_new_chain(folder):
    """Its development keys are plain repeated bytes, which nobody can take for secrets."""
    numbers = itertools.count(1)
    plain_keys = SimpleNamespace(token_bytes=lambda size: bytes([next(numbers)]) * size)
    with mock.patch("piecework.keys.development.secrets", plain_keys):
        async with (
            dev_chain(folder, node_url="http://127.0.0.1:0") as deployment,
            Rpc(deployment.rpc_url) as rpc,
        ):
            node = NodeUnderTest(Chain(deployment, rpc), folder / "node")
            await node.start()
            yield node
            await node.http.aclose()


def main(record):
    """Run `record(folder)`, and pack the folder, with the facts that it returns, into argv[1]."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        facts = asyncio.run(record(folder)) | {"wall_time": int(time.time())}
        (folder / "node/deployment.json").rename(folder / "deployment.json")
        (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
        pack(folder, Path(sys.argv[1]))
