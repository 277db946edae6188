"""Batch files, and a real node and worker to run them on."""

import asyncio
import contextlib
import json

from piecework import AsyncClient, Refusal, Reply, State, Worker
from tests.support.waiting import eventually
from tests.worker.market import function_model

EMBEDDER = "all-MiniLM-L6-v2"


def line(custom_id, text=None, /, **changes):
    messages = [{"role": "user", "content": text or f"about {custom_id}"}]
    body = {"model": "chat", "messages": messages, "max_tokens": 100}
    fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(fields | changes)


def lines(count):
    return [line(f"id-{n}") for n in range(count)]


class Desk:
    """The chat model shouts its prompt back, once `release` is set, unless it is in `refused`."""

    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        self.file, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.state = folder / "out.jsonl.state"
        self.release = asyncio.Event()
        self.release.set()
        self.refused = set()
        self.prompts = []

    def write(self, *texts):
        self.file.write_text("".join(f"{text}\n" for text in texts))

    def rows(self):
        return [json.loads(row) for row in self.output.read_text().splitlines()]

    def codes(self):
        return [row["error"] and row["error"]["code"] for row in self.rows()]

    def answers(self):
        """Of the chat lines that have one."""
        bodies = [row["response"]["body"] for row in self.rows() if row["response"]]
        return [body["choices"][0]["message"]["content"] for body in bodies]

    def client(self, **options):
        return AsyncClient(self.node.deployment, **options)

    async def run(self, *, client=None, **options):
        async with self.client(**client or {}) as own:
            return await own.run_batch(self.file, self.output, **options)

    async def plan(self, **options):
        async with self.client() as client:
            return await client.plan_batch(self.file, self.output, **options)

    async def jobs(self, state=None):
        async with self.client() as client:
            return await client.list(state=state, limit=None)

    async def until(self, **counts):
        """Wait until the wallet has so many jobs in each state."""
        async with self.client() as client:

            async def reached():
                states = [job.state for job in await client.list(limit=None)]
                return all(states.count(State[name.upper()]) == n for name, n in counts.items())

            await eventually(reached, timeout=60)

    async def tokens(self):
        owner = self.node.chain.wallet("client").address
        return await self.node.chain.contracts.usdc.read("balanceOf", owner)

    async def chat(self, request):
        prompt = request.input["messages"][-1]["content"]
        self.prompts.append(prompt)
        await self.release.wait()
        if prompt in self.refused:
            raise Refusal("invalid_input", "Not today.")
        reply = Reply.text(prompt.upper(), completion_tok=3)
        return Reply(reply.body, 99) if prompt == "overbill" else reply

    async def embed(self, request):
        return {"object": "list", "data": [{"index": 0, "embedding": [0.5, 0.25]}]}

    @contextlib.asynccontextmanager
    async def serving(self, *, wallet=None, **settings):
        wallet = wallet or self.node.chain.wallet("provider")
        models = [function_model(self.chat, **settings), function_model(self.embed, EMBEDDER)]
        worker = Worker(self.node.deployment, wallet, self.folder / wallet.address, models)
        running = asyncio.create_task(worker.run())
        try:
            await worker.ready()
            yield
        finally:
            self.release.set()
            worker.stop()
            await running

    async def new_operator(self):
        wallet = await self.node.chain.new_wallet()
        await self.node.curate("provider_registry", "register", wallet.address, 1000, True, 1000)
        return wallet
