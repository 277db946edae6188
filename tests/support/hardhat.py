"""Hardhat's node: an EVM and a JSON-RPC server that share no code with anvil's."""

import asyncio
import contextlib
import json
import os
import subprocess

from tests.support.commands import free_port, is_listening
from tests.support.npm import npm_package
from tests.support.waiting import eventually

VERSION = "2.29.1"


@contextlib.asynccontextmanager
async def run_hardhat(folder, **network):
    """Yields its URL. `network` holds settings of Hardhat's network, such as `chainId`."""
    package = await asyncio.to_thread(npm_package, "hardhat", VERSION)
    folder.mkdir()
    (folder / "node_modules").symlink_to(package.parent)
    config = json.dumps({"networks": {"hardhat": network}})
    (folder / "hardhat.config.js").write_text(f"module.exports = {config};\n")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    # A home without the user's consent to telemetry. In CI it asks for none, and fetches no news.
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "CI": "true"}
    process = await asyncio.create_subprocess_exec(
        *("node", package / "internal/cli/bootstrap.js"),
        *("node", "--hostname", "127.0.0.1", "--port", str(port)),
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )

    async def has_started():
        assert process.returncode is None, "Hardhat has exited"
        return is_listening(url)

    try:
        await eventually(has_started, timeout=90)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
