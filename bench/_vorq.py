"""The stock VORQ client and daemon on our node, on loopback, and set to go as fast as they can."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import vorq
from _stack import MODEL, PIECEWORK, RATES, START_SECS, Parts
from aiohttp import web

from piecework import AsyncClient, NoProvider
from piecework.keys.wallet import Wallet
from piecework.protocol.container import box_key_of

ENDED = {"completed", "failed", "cancelled", "expired"}
# Their own waiting looks once a minute, so the benchmark asks for them.
LOOK_SECS = 0.25
COMPLETION = {
    "choices": [{"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1},
}


@asynccontextmanager
async def stock_pair(parts: Parts, slots: int) -> AsyncIterator[vorq.Client]:
    """Their client, once their daemon serves. It can only call a server, which does nothing."""

    async def complete(request: web.Request) -> web.Response:
        return web.json_response(COMPLETION)

    server = web.ServerRunner(web.Server(complete, access_log=None))
    await server.setup()
    try:
        await web.TCPSite(server, "127.0.0.1", 0).start()
        await _start_daemon(parts, slots, f"http://127.0.0.1:{server.addresses[0][1]}/v1")
        url, key = parts.deployment.node_url, parts.deployment.accounts["client"].key
        os.environ["no_proxy"] = "*"
        signer, verifier = vorq.WalletSigner(key), vorq.Verifier(url)
        async with vorq.Client(base_url=url, gateway=url, signer=signer, verifier=verifier) as sdk:
            yield sdk
    finally:
        await server.cleanup()


async def as_one_batch(sdk: vorq.Client, prompts: list[str]) -> None:
    lines = [{"body": {"model": MODEL, "input": prompt}} for prompt in prompts]
    batch = await _ended(await sdk.batches.submit(lines, validate_params=False))
    _require_answers(await batch.results(), len(prompts))


async def as_single_jobs(sdk: vorq.Client, prompts: list[str], at_once: int) -> None:
    turn = asyncio.Semaphore(at_once)

    async def run(prompt: str) -> object:
        async with turn:
            job = await _ended(await sdk.submit(MODEL, prompt, validate_params=False))
            return await job.result()

    _require_answers(await asyncio.gather(*map(run, prompts)), len(prompts))


async def _start_daemon(parts: Parts, slots: int, backend_url: str) -> None:
    url, key = parts.deployment.node_url, parts.deployment.accounts["provider"].key
    box_key = bytes(box_key_of(Wallet(key))).hex()
    publish = (PIECEWORK, "publish-box-key", "--json")
    await parts.run(*publish, env={"PIECEWORK_BOX_KEY": box_key})

    provider = {"api_url": url, "wallet_key": key, "box_key": box_key, "capacity": slots}
    provider |= {"poll_interval_s": 0.01, "metrics_port": 0}
    provider |= {"state_db": str(parts.folder / "vorqd.sqlite")}
    backend = {"preset": "openai-chat", "base_url": backend_url, "model": MODEL}
    slas = {"1h": RATES, "24h": RATES}
    model = {"model": MODEL, "modality": "text", "slas": slas, "backend": backend}
    config = parts.folder / "vorqd.yaml"
    config.write_text(json.dumps({"provider": provider, "models": [model]}))
    daemon = (PIECEWORK.with_name("vorqd"), "--config", config)
    await parts.start("worker", *daemon, env={"VORQ_PIN_GATEWAY": url})
    async with AsyncClient(parts.deployment) as client, asyncio.timeout(START_SECS):
        while True:
            with suppress(NoProvider):
                await client.prepare(MODEL, "Is anybody serving?")
                return
            await asyncio.sleep(LOOK_SECS)


async def _ended(handle: Any) -> Any:
    while await handle.status() not in ENDED:  # noqa: ASYNC110 (they have nothing to wait on)
        await asyncio.sleep(LOOK_SECS)
    return handle


def _require_answers(results: list[Any], count: int) -> None:
    answered = sum(getattr(result, "text", None) == "Done." for result in results)
    if answered != count:
        raise RuntimeError(f"Only {answered} of {count} jobs were answered.")
