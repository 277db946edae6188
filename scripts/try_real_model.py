"""OpenAI's package, the gateway, a node, a worker and a real model server, all on loopback.

    python scripts/try_real_model.py PATH/TO/transformers

Over a channel and with escrowed jobs, at two-second blocks, it checks that the answer and the
billed count are the server's own, and that a server which is down costs nothing. It also checks
that leaving a stream stops the model, and prints a stream's cost and the time to its first token.
Whatever it starts, it stops.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from openai import OpenAI

from piecework import CallFailed, Client, State

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = Path(__file__).parents[1] / "examples" / "worker.toml"
PIECEWORK = Path(sys.executable).with_name("piecework")
QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 30, "temperature": 0}
STORY = [{"role": "user", "content": "Write a very long story about a lighthouse keeper."}]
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


def stop(process):
    process.terminate()
    process.wait()


@contextmanager
def running(log, ready, *command):
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        wait_for(ready, log, process)
        yield process
    finally:
        stop(process)


def check(claim, holds):
    print("ok    " if holds else "FAILED", claim, flush=True)
    if not holds:
        sys.exit(1)


def processor_time(process):
    return subprocess.check_output(["ps", "-o", "time=", "-p", str(process.pid)])


def goes_idle(process):
    """Return whether the process stops computing within about four seconds."""
    for _ in range(3):
        before = processor_time(process)
        time.sleep(2)
        if processor_time(process) == before:
            return True
    return False


def time_a_stream(name, sdk, model):
    started, first_token, cost = time.monotonic(), None, 0
    request = {"model": model, "messages": STORY, "max_tokens": 40, "temperature": 0}
    for chunk in sdk.chat.completions.create(**request, stream=True):
        if first_token is None and chunk.choices and chunk.choices[0].delta.content:
            first_token = time.monotonic() - started
        cost = getattr(chunk, "piecework", {}).get("cost", cost)
    print(
        f"{name}: 40 tokens for {cost} atomic units, the first after {first_token:.2f} s "
        f"and the last after {time.monotonic() - started:.2f} s"
    )


def leave_a_stream(client, server):
    parameters = {"max_tokens": 2000, "temperature": 0}
    with client.stream(STORY, "chat", parameters=parameters) as stream:
        text = "".join(islice((chunk.text for chunk in stream if chunk.text), 5))
    check(f"leaving a stream after {text!r} stops the model", goes_idle(server))
    check(f"it is billed for {stream.receipt.units_out} tokens", stream.receipt.units_out < 20)


def call_fails(client):
    try:
        client.chat(QUESTION, "chat", payment="channel")
    except CallFailed as error:
        print(f"The SDK says: {error}")
        return True
    return False


def try_the_endpoints(sdk, server, payment):
    own = server.chat.completions.create(model=MODEL, **CHAT)
    text, tokens = own.choices[0].message.content, own.usage.completion_tokens
    print(f"The server alone: {text!r}, in {tokens} tokens")

    paid = sdk.chat.completions.create(model="chat", **CHAT)
    bill = paid.piecework
    check("a chat gives the server's text", paid.choices[0].message.content == text)
    check(f"it is paid by {payment}", (bill["job_id"] is None) == (payment == "channel"))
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
    time_a_stream("The server alone", server, MODEL)
    time_a_stream(f"Paid by {payment}", sdk, "chat")


def main(transformers, folder, stack):
    for name in [name for name in os.environ if name.startswith("PIECEWORK_")]:
        del os.environ[name]
    os.environ["PIECEWORK_GATEWAY_TOKEN"] = token = secrets.token_hex()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # With a thread for each core, the model stalls whenever the chain or the node needs one.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    server_port = free_port()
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

    def start_gateway(*options):
        port = free_port()
        process = start_part("gateway", "Ready.", "--port", port, *options)
        return process, OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=token)

    server = start_server()
    direct = OpenAI(base_url=f"http://127.0.0.1:{server_port}/v1", api_key="none")
    start_part("dev", "Ready.", "--port", 0, "--no-worker", "--block-time", 2)
    worker = start_part("worker", "Serving ", "--config", config)
    client = stack.enter_context(Client(folder / "dev"))

    gateway, sdk = start_gateway()
    try_the_endpoints(sdk, direct, "channel")
    leave_a_stream(client, server)
    stop(gateway)

    _, sdk = start_gateway("--payment", "job")
    try_the_endpoints(sdk, direct, "job")

    stop(server)
    spent = client.spent
    check("with the server stopped, a call fails", call_fails(client))
    check("it costs nothing", client.spent == spent)
    job = client.submit("chat", CHAT)
    wait_for("are paused", folder / "worker.log", worker)
    time.sleep(4)
    check("an order is not claimed in two blocks", client.job(job.job_id).state is State.OPEN)
    start_server()
    check("with it back, that order is served", "Paris" in str(client.result(job.job_id).body))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as started:
        main(sys.argv[1], Path(scratch), started)
