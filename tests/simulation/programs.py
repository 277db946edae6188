"""What the forked processes run: the `piecework` command, a provider, and a user of the SDK."""

import asyncio
import io
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from piecework import AsyncClient, JobCancelled, JobFailed, PieceworkError, Refusal, Reply, Worker
from piecework.cli import main
from piecework.client.errors import JobError, SubmissionUnknown, UnknownJob
from piecework.client.orders import sign
from piecework.nodeapi import OutcomeUnknown
from piecework.protocol.wire.batches import Batch, NewBatch
from tests.simulation import clock, workload
from tests.simulation.workload import MODEL, SHORT_SLA

REPORT = "\x1e"
"""Starts a line that is for the simulation, and no part of the product's log."""
WRITE_REFUSED = "write refused"
_PAUSE_SECS = 3


def run(pipe, clock_path, place, environment, function, arguments):
    # A group of its own, out of the way of signals that a terminal or a shell sends to ours.
    os.setpgid(0, 0)
    for descriptor in (1, 2):
        os.dup2(pipe.fileno(), descriptor)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
    for name in [name for name in os.environ if name.startswith(("PIECEWORK_", "AWS_", "PG"))]:
        del os.environ[name]
    os.environ.update(environment)
    signal.signal(signal.SIGXFSZ, lambda *_: _say(WRITE_REFUSED))
    threading.Thread(target=_end_with_the_simulation, daemon=True).start()
    clock.follow(clock_path, place, pipe.fileno())
    sys.exit(function(*arguments))


def _end_with_the_simulation():
    multiprocessing.parent_process().join()
    os._exit(1)


def _say(text):
    os.write(sys.stdout.fileno(), f"{REPORT}{text}\n".encode())


def command(*arguments):
    return main([str(argument) for argument in arguments])


def provider(folder):
    worker = Worker(folder=folder)

    @worker.serve(MODEL, rate_in="0.10", rate_out="0.40", slots=8)
    async def answer(request):
        text = request.parameters.get("input") or request.parameters["messages"][0]["content"]
        if text.startswith("refused"):
            raise Refusal("invalid_input", "It asked to be refused.")
        await asyncio.sleep(8 if text.startswith("slow") else 0)
        return Reply.text(workload.answer_to(text), completion_tok=workload.BILLED_TOKENS)

    try:
        worker.main()
    except (PieceworkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def customer(seed, name, first, unfinished, calm):
    """Orders from number `first` on until the file `calm` appears, and sees every job to its end.

    `unfinished` has the acknowledgements that an earlier process got.
    """

    async def shop():
        async with AsyncClient(max_total_cost="1000") as client, asyncio.TaskGroup() as tasks:
            for told in unfinished:
                errand = workload.errand(seed, name, told["number"])
                tasks.create_task(_collect(client, errand, told["job_id"], told["batch_id"]))
            for number in itertools.count(first):
                if Path(calm).exists():  # noqa: ASYNC240
                    break
                errand = workload.errand(seed, name, number)
                _report("begun", errand)
                tasks.create_task((_move if errand.moves_money else _order)(client, errand))
                await asyncio.sleep(errand.pause)

    asyncio.run(shop())


def _report(event, errand, **facts):
    _say(json.dumps({"event": event, "number": errand.number, "kind": errand.kind, **facts}))


async def _move(client, errand):
    """Never repeated: the SDK says to read the balance first."""
    try:
        await getattr(client, errand.kind)(f"0.{errand.tag:06d}")
    except PieceworkError as error:
        in_doubt = isinstance(error, OutcomeUnknown) or "succeeded" in str(error)
        _report("unknown" if in_doubt else "refused", errand, error=repr(error))
    else:
        _report("moved", errand, amount=errand.tag)


async def _order(client, errand):
    options = {"units_out": errand.tag, "prepaid": errand.prepaid}
    if errand.kind == "open":
        options |= {"open_order": True}
    elif errand.kind in ("lapsing", "abandoned"):
        # No worker quotes this SLA.
        options |= {"open_order": True, "rate_in": "1", "rate_out": "1"}
        options |= {"sla": SHORT_SLA, "expires_in": 2 * SHORT_SLA}
    try:
        draft = await client.prepare(MODEL, errand.text, **options)
        while True:
            try:
                batch_id = await (_file if errand.kind == "filed" else _post)(client, draft)
                break
            except SubmissionUnknown:
                if time.time() > draft.order.expires_at:
                    raise
                await asyncio.sleep(_PAUSE_SECS)
    except PieceworkError as error:
        in_doubt = isinstance(error, JobError) or errand.kind == "filed"
        _report("unknown" if in_doubt else "refused", errand, error=repr(error))
        return
    _report("acknowledged", errand, job_id=draft.job_id, batch_id=batch_id)
    await _collect(client, errand, draft.job_id, batch_id)


async def _post(client, draft):
    await client.post(draft)


async def _file(client, draft):
    """Leaves the order with the node, in one of its batches, behind a line that is no order."""
    node = client._node
    order = sign(draft, node.wallet, node.domains).to_wire(node.info.decimals, exclude_none=True)
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", io.BytesIO(f"{{}}\n{json.dumps(order)}\n".encode()), filename="orders")
    body = form()
    content, headers = await body.as_bytes(), {"content-type": body.content_type}
    file = await node._json("POST", "/v1/files", content=content, headers=headers, session=True)
    batch = NewBatch(input_file_id=file["id"], endpoint="/v1/responses", completion_window="24h")
    headers = {"content-type": "application/json", "idempotency-key": draft.job_id}
    request = {"content": node._encode(batch), "headers": headers, "session": True}
    return (await node._json("POST", "/v1/batches", **request))["id"]


async def _collect(client, errand, job_id, batch_id):
    while batch_id:
        await asyncio.sleep(_PAUSE_SECS)
        with suppress(PieceworkError):
            batch = await client._node.get(f"/v1/batches/{batch_id}", Batch, session=True)
            if batch.status not in ("validating", "in_progress", "finalizing"):
                _report("closed", errand, status=batch.status, **dict(batch.request_counts))
                break
    if errand.kind == "abandoned":
        return None  # Waiting would reclaim it, and that is left to the keepers.
    if errand.kind == "cancelled":
        with suppress(JobError):
            await client.cancel(job_id)
    while True:
        try:
            return _report("ended", errand, **await _ending(client, errand, job_id))
        except JobError as error:
            _report("asks again", errand, error=repr(error))
            await asyncio.sleep(_PAUSE_SECS)


async def _ending(client, errand, job_id):
    try:
        result = await client.result(job_id)
    except JobFailed as failure:
        return {"ending": "failed", "code": failure.code}
    except JobCancelled:
        return {"ending": "cancelled"}
    except UnknownJob:
        if errand.kind != "lapsing":
            raise
        return {"ending": "expired before it was mined again"}
    right = result.text == workload.answer_to(errand.text)
    return {"ending": "settled", "right": right, "cost": result.cost}
