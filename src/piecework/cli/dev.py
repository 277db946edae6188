"""`piecework dev`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from piecework.cli.options import Json
from piecework.cli.output import note, print_fields, print_json, say

if TYPE_CHECKING:
    from piecework.chain.deployment import Deployment


async def dev(
    *,
    folder: Annotated[Path | None, Parameter(name="--dir")] = None,
    port: int = 8402,
    no_node: bool = False,
    no_worker: bool = False,
    no_keeper: bool = False,
    block_time: float | None = None,
    backend: str | None = None,
    model: str = "chat",
    json: Json = False,
) -> None:
    """Run a chain, a node, a worker and a keeper on this machine, until Ctrl-C.

    Parameters
    ----------
    folder
        Where everything is kept. With the default, other commands need no settings.
    port
        The node's port.
    no_node
        Run the chain alone.
    no_worker
        Run no worker, so that yours can be the provider.
    no_keeper
        Run no keeper, so that automations wait for yours.
    block_time
        Seconds between blocks. By default a block is mined for each transaction.
    backend
        The base URL of an OpenAI-compatible server, for the worker to serve chat jobs with.
    model
        The name to register that server's model under, and to ask the server for.
    """
    import asyncio

    from piecework.devnet.stack import DevStack
    from piecework.keys.accounts import FILE_NAME, default_dev_dir
    from piecework.runtime.logs import log_to_stderr
    from piecework.runtime.signals import until_signalled
    from piecework.worker import embedder_model, fetch_model, server_model

    home = (folder or default_dev_dir()).expanduser().absolute()
    models = []
    if not (no_node or no_worker):
        models = [embedder_model(), *([server_model(backend, model)] if backend else [])]
        fetch_model()

    async def announce_and_wait(deployment: "Deployment") -> None:
        deployment.save(home / FILE_NAME)
        facts = {
            "deployment": str(home / FILE_NAME),
            "rpc_url": deployment.rpc_url,
            "node_url": None if no_node else deployment.node_url,
            "dashboard": None if no_node else f"{deployment.node_url}/",
        }
        if json:
            print_json(facts | {"serving": [served.name for served in models]})
        else:
            print_fields(facts | {"serving": ", ".join(m.name for m in models) or None})
            hint = "" if folder is None else " Set PIECEWORK_DEPLOYMENT to that file to use it."
            say(f"\nReady.{hint} Ctrl-C stops everything.")
        await asyncio.Future()

    log_to_stderr()
    stack = DevStack(
        home, port, not no_node, models, model, block_time, progress=note, with_keeper=not no_keeper
    )
    await until_signalled(stack.run(announce_and_wait))
