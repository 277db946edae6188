"""OpenAI's package, the gateway, a node, a worker and a real model server, all on loopback.

    python scripts/try_real_model.py PATH/TO/transformers

It checks that the answer and the billed count are the server's own, and that a server which is
down costs nothing. Whatever it starts, it stops.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from openai import OpenAI

from piecework import Client, State

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = Path(__file__).parents[1] / "examples" / "worker.toml"
PIECEWORK = Path(sys.executable).with_name("piecework")
QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 30, "temperature": 0}
START_SECS = 600


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(words, log, process):
    give_up_at = time.monotonic() + START_SECS
    while words not in log.read_text():
        if process.poll() is not None or time.monotonic() > give_up_at:
            sys.exit(f"{log.stem} did not say {words!r}:\n{log.read_text()}")
        time.sleep(0.1)


@contextmanager
def running(log, ready, *command):
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        wait_for(ready, log, process)
        yield process
    finally:
        process.terminate()
        process.wait()


def check(claim, holds):
    print("ok    " if holds else "FAILED", claim, flush=True)
    if not holds:
        sys.exit(1)


def try_the_endpoints(sdk, server):
    own = server.chat.completions.create(model=MODEL, **CHAT)
    text, tokens = own.choices[0].message.content, own.usage.completion_tokens
    print(f"The server alone: {text!r}, in {tokens} tokens")

    paid = sdk.chat.completions.create(model="chat", **CHAT)
    bill = paid.piecework
    check("a chat gives the server's text", paid.choices[0].message.content == text)
    check(
        f"it is billed for {bill['billed_tokens']} tokens, at {bill['cost']} atomic units in all",
        (bill["billed_tokens"], bill["miscount"]) == (tokens, None),
    )
    with sdk.chat.completions.stream(model="chat", **CHAT) as stream:
        streamed = stream.get_final_completion().choices[0].message.content
    check("a streamed chat gives the same", streamed == text)

    request = {"model": "chat", "input": QUESTION, "temperature": 0}
    with sdk.responses.stream(**request, max_output_tokens=30) as stream:
        streamed = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
    check("a streamed response gives the same", streamed == text)
    cut = sdk.responses.create(**request, max_output_tokens=3)
    check(
        f"a ceiling of 3 tokens gives {cut.output_text!r}, {cut.status}",
        (cut.status, cut.piecework["billed_tokens"]) == ("incomplete", 3),
    )
    vector = sdk.embeddings.create(model="all-MiniLM-L6-v2", input=QUESTION).data[0].embedding
    check("the same worker embeds, in 384 dimensions", len(vector) == 384)


def main(transformers, folder, stack):
    for name in [name for name in os.environ if name.startswith("PIECEWORK_")]:
        del os.environ[name]
    os.environ["PIECEWORK_GATEWAY_TOKEN"] = token = secrets.token_hex()
    server_port, gateway_port = free_port(), free_port()
    config = folder / "worker.toml"
    config.write_text(CONFIG.read_text().replace(":8000", f":{server_port}"))

    def start(name, ready, *command):
        print(f"Starting the {name}", flush=True)
        return stack.enter_context(running(folder / f"{name}.log", ready, *command))

    def start_server():
        address = ("--host", "127.0.0.1", "--port", server_port)
        return start("server", "running on", transformers, "serve", MODEL, *address)

    def start_part(name, ready, *options):
        return start(name, ready, PIECEWORK, name, "--dir", folder / "dev", *options)

    server = start_server()
    start_part("dev", "Ready.", "--port", 0, "--no-worker")
    worker = start_part("worker", "Serving ", "--config", config)
    start_part("gateway", "Ready.", "--port", gateway_port)
    sdk = OpenAI(base_url=f"http://127.0.0.1:{gateway_port}/v1", api_key=token)
    try_the_endpoints(sdk, OpenAI(base_url=f"http://127.0.0.1:{server_port}/v1", api_key="none"))

    server.terminate()
    server.wait()
    waiting = ThreadPoolExecutor().submit(sdk.chat.completions.create, model="chat", **CHAT)
    wait_for("are paused", folder / "worker.log", worker)
    with Client(folder / "dev") as client:
        [job] = client.list(limit=1)
    check("with the server stopped, an order is not claimed", job.state is State.OPEN)
    start_server()
    check("with it back, that order is served", waiting.result().piecework["job_id"] == job.job_id)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as started:
        main(sys.argv[1], Path(scratch), started)
