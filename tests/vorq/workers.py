"""Their daemon and our worker, each serving the chat model from the same server."""

import asyncio
import contextlib
import json

from vorqd.cli import build_daemon
from vorqd.config import load_config

from piecework.protocol.container import box_key_of
from piecework.protocol.wire.ops import SetIdentityOp
from piecework.worker import Worker, server_model
from tests.support.node import CHAT, ScriptedProvider, ok
from tests.support.waiting import eventually
from tests.worker.servers import Answer, ModelServer, completion

RATES = {"rate_in": "0.1", "rate_out": "0.4"}
TOKENS = 7
REFUSED = "Refuse this."


class EchoServer(ModelServer):
    """Says each prompt back, and refuses one."""

    def complete(self, received):
        prompt = received.json["messages"][-1]["content"]
        if prompt == REFUSED:
            return Answer({"error": {"message": "No."}}, 400)
        return Answer(completion(prompt, TOKENS))


def daemon_config(node, model, folder, *, modality="text"):
    operator = node.chain.wallet("provider")
    config = {
        "provider": {
            "api_url": node.url,
            "wallet_key": "0x" + operator.secret.hex(),
            "box_key": bytes(box_key_of(operator)).hex(),
            "capacity": 16,
            "metrics_port": 0,  # any that is free
            "poll_interval_s": 0.05,
            "state_db": str(folder / "vorqd.sqlite"),
        },
        "models": [
            {
                "model": "chat",
                "modality": modality,
                "slas": {"1h": RATES, "24h": RATES},
                "backend": {"preset": "openai-chat", "base_url": f"{model.url}/v1", "model": "m"},
            }
        ],
    }
    path = folder / "vorqd.yaml"
    path.write_text(json.dumps(config))
    return path


async def publish_box_key(node):
    provider, now = ScriptedProvider(node, node.chain.wallet("provider")), await node.chain.now()
    key = bytes(provider.box_key.public_key)
    signature = provider.wallet.sign(provider.domains.set_identity(key, b"", now))
    identity = SetIdentityOp(box_key=key, evidence=b"", issued_at=now, signature=signature)
    ok(await provider.send(identity))


async def until_live(node, running):
    await eventually(lambda: running() is False or node.provider_slots(CHAT, 1).free, timeout=90)


@contextlib.asynccontextmanager
async def their_worker(node, model, folder, **settings):
    """What the `vorqd` command runs, without the cost of a process."""
    if node.catalog.providers[1].box_key is None:
        await publish_box_key(node)
    daemon = build_daemon(load_config(daemon_config(node, model, folder, **settings)))
    await daemon.start()
    stop = asyncio.Event()
    serving = asyncio.create_task(daemon.serve(stop))
    try:
        await until_live(node, lambda: not serving.done())
        yield
    finally:
        model.gate.set()
        stop.set()
        await serving


@contextlib.asynccontextmanager
async def our_worker(node, model, folder):
    served = server_model(model.url, "chat", **RATES)
    worker = Worker(node.deployment, models=[served], folder=folder / "worker")
    serving = asyncio.create_task(worker.run())
    try:
        await worker.ready()
        yield
    finally:
        model.gate.set()
        worker.stop()
        await serving
