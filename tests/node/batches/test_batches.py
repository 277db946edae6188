"""Files of signed orders: planned, posted, watched and reported on."""

import asyncio
import errno
import io
import json
import time
from collections import Counter
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from piecework.node.batches import batch_queries, runner
from piecework.node.batches import lines as reading
from piecework.node.batches.plan import allocate
from piecework.node.batches.runner import lines_to_post
from piecework.node.indexer.indexer import IndexWriter
from piecework.node.market import job_queries
from piecework.protocol.wire.batches import PlanEntry
from piecework.protocol.wire.orders import Candidate
from piecework.runtime.retry import Backoff
from tests.support.http import HANG_UP
from tests.support.node import CHAT, DAY, EMBEDDER, HOUR, ok, refusal_of, wire
from tests.support.proxy import answer
from tests.support.waiting import eventually

FINISHED = ("completed", "failed", "expired", "cancelled")


def jsonl(lines):
    def text(line):
        return (
            line
            if isinstance(line, str)
            else json.dumps(line if isinstance(line, dict) else wire(line))
        )

    return "".join(f"{text(line)}\n" for line in lines).encode()


async def create(customer, file_id, **changes):
    body = {"input_file_id": file_id, "endpoint": "/v1/responses", "completion_window": "24h"}
    return await customer.request("POST", "/v1/batches", json=body | changes)


class Batch:
    @classmethod
    async def of(cls, customer, lines, **changes):
        self = cls()
        self.file = ok(await customer.upload("batch", jsonl(lines)))
        self.created = ok(await create(customer, self.file["id"], **changes))
        self.customer, self.id = customer, self.created["id"]
        return self

    async def read(self):
        return ok(await self.customer.request("GET", f"/v1/batches/{self.id}"))

    async def cancel(self):
        return await self.customer.request("POST", f"/v1/batches/{self.id}/cancel")

    async def finished(self):
        """The first answer with a final status, and the rows of the files that it names."""

        async def look():
            batch = await self.read()
            return batch["status"] in FINISHED and batch

        batch = await eventually(look, timeout=90)
        return batch, *[await self._rows(batch[f"{kind}_file_id"]) for kind in ("output", "error")]

    async def _rows(self, file_id):
        if file_id is None:
            return []
        content = (await self.customer.request("GET", f"/v1/files/{file_id}/content")).content
        return [json.loads(row) for row in content.decode("ascii").splitlines()]


async def jobs_on_chain(node, count):
    async def look():
        found = (await node.get("/evm/jobs", limit=1000))["jobs"]
        return len(found) >= count and found

    return await eventually(look, timeout=90)


async def orders(customer, count, **terms):
    return await asyncio.gather(*(customer.order(**terms) for _ in range(count)))


def codes(errors):
    return [row["error"]["code"] for row in errors]


@pytest.fixture
async def three_confirmations(node, proxy, provider, monkeypatch):
    with monkeypatch.context() as only_for_the_node:
        only_for_the_node.setenv("PIECEWORK_CONFIRMATIONS", "3")
        await node.restart(rpc_url=proxy.url)
    monkeypatch.setattr(runner, "PAUSE_SECS", 0.02)


def calls_of(monkeypatch, name):
    """A list that grows each time that the store has answered this question."""
    real, calls = getattr(batch_queries, name), []

    def noting(*arguments):
        calls.append(result := real(*arguments))
        return result

    monkeypatch.setattr(batch_queries, name, noting)
    return calls


@pytest.mark.both_databases
async def test_a_batch_reports_how_each_of_its_jobs_ended(node, customer, provider):
    lines = [*await orders(customer, 4), await customer.order(expires_in=HOUR // 2)]
    settled, failed, cancelled, overdue, _ = job_ids = [line.job_id for line in lines]
    batch = await Batch.of(customer, lines, metadata={"run": "7"})
    assert (batch.created["status"], batch.file["vorq"]["lines"]) == ("validating", 5)

    await jobs_on_chain(node, 5)
    for job_id in (settled, failed, overdue):
        await provider.claim(job_id)
    result_cid = (await provider.settle(settled, completion_tok=1000))["result_cid"]
    await provider.fail(failed)
    ok(await customer.cancel(cancelled))
    running = await batch.read()
    assert (running["status"], running["output_file_id"]) == ("in_progress", None)
    assert running["request_counts"] == {"total": 5, "completed": 1, "failed": 2}

    await node.chain.advance(HOUR + 1)
    done, output, errors = await batch.finished()
    assert (done["status"], done["metadata"]) == ("completed", {"run": "7"})
    assert done["request_counts"] == {"total": 5, "completed": 1, "failed": 4}
    assert (
        done["created_at"] <= done["in_progress_at"] < done["finalizing_at"] <= done["completed_at"]
    )
    job = await node.job(settled)
    assert output == [
        {
            "id": f"batch_req_{batch.id.removeprefix('batch_')}_1",
            "custom_id": None,
            "response": {"status_code": 200, "request_id": settled, "body": None},
            "error": None,
            "vorq": {
                "job_id": settled,
                "result_cid": result_cid,
                "provider": 1,
                "rate_in": "1",
                "rate_out": "2",
                "gas_fee": job["gas_fee"],
                "fee": job["fee"],
                "completion_tok": 1000,
            },
        }
    ]
    assert codes(errors) == ["provider_fail", "cancelled", "reclaim", "expired"]
    assert [row["vorq"] for row in errors] == [
        {"job_id": job_id, "line": line} for line, job_id in enumerate(job_ids[1:], 2)
    ]
    assert refusal_of(await batch.cancel()) == (400, "batch_not_cancellable")

    await node.collect_blobs(done["created_at"] + 29 * DAY)
    file = ok(await customer.request("GET", f"/v1/files/{done['error_file_id']}"))
    assert (file["purpose"], file["status"], file["vorq"]["lines"]) == (
        "batch_output",
        "processed",
        4,
    )
    ok(await customer.request("GET", f"/v1/files/{batch.file['id']}"))


async def test_a_bad_line_is_reported_by_number_and_the_others_go_on(node, customer):
    good, earlier, other = await orders(customer, 3)
    ok(await customer.submit(earlier))
    pauper = await node.new_customer(tokens=0)
    faults = [
        ("invalid_json", "{é"),
        ("invalid_line", "[]"),
        ("invalid_line", {"custom_id": "a", "body": {"input": "a secret"}}),
        ("endpoint_mismatch", wire(other) | {"url": "/v1/embeddings"}),
        ("order_expired", await customer.order(expires_in=-1)),
        ("expiry_too_far", await customer.order(expires_in=2 * DAY)),
        ("sla_too_long", await customer.order(sla_secs=DAY)),
        ("invalid_model", await customer.order(model_id=99)),
        ("insufficient_payment", wire(await customer.order()) | {"amount": "0.000001"}),
        ("invalid_order_signature", wire(await customer.order()) | {"units_in": 1}),
        (
            "commitment_mismatch",
            wire(await customer.order(located=False)) | {"container": wire(good)["container"]},
        ),
        ("insufficient_funds", await pauper.order()),
        ("DuplicateJob", earlier),
        ("duplicate_job_id", good),
    ]
    lines = [wire(good) | {"url": "/v1/responses"}, " ", *(line for _, line in faults)]
    batch = await Batch.of(customer, lines, completion_window="1h")
    await jobs_on_chain(node, 2)
    ok(await customer.cancel(good.job_id))

    done, _, errors = await batch.finished()
    assert (done["status"], done["output_file_id"]) == ("completed", None)
    assert codes(errors) == ["cancelled", *(code for code, _ in faults)]
    assert [row["vorq"] for row in errors[1:]] == [
        {"job_id": None, "line": line} for line in range(2, len(faults) + 2)
    ]
    assert "a secret" not in json.dumps(errors)


async def test_lines_are_posted_in_full_transactions(node, customer):
    await Batch.of(customer, await orders(customer, 130))
    job_ids = [job["job_id"] for job in await jobs_on_chain(node, 130)]
    rows = await node.database.read(job_queries.by_id, job_ids)
    assert sorted(Counter(row.posted_tx for row in rows.values()).values()) == [2, 64, 64]


async def test_a_batch_waits_for_capacity_and_a_cancel_stops_what_is_not_posted(
    node, customer, provider
):
    await node.restart(max_open_orders=2)
    lines = await orders(customer, 6)
    batch = await Batch.of(customer, lines)
    await jobs_on_chain(node, 2)
    for line in lines[:2]:
        await provider.claim(line.job_id)
    await jobs_on_chain(node, 4)

    first = ok(await batch.cancel())
    assert first["status"] == "cancelling"
    for line in lines[2:4]:
        await provider.claim(line.job_id)
    for line in lines[:4]:
        await provider.settle(line.job_id)
    done, output, errors = await batch.finished()
    assert (done["status"], len(output), codes(errors)) == ("cancelled", 4, ["cancelled"] * 2)
    assert [row["vorq"]["job_id"] for row in errors] == [None, None]
    assert len(await jobs_on_chain(node, 4)) == 4
    repeat = ok(await batch.cancel())
    assert (repeat["status"], repeat["cancelling_at"]) == ("cancelled", first["cancelling_at"])


async def test_an_upload_that_a_waiting_line_names_is_kept_for_it(node, customer, provider):
    await node.restart(max_open_orders=1)
    first, large = await orders(customer, 2)
    cid = ok(await customer.upload("input", large.container))["vorq"]["cid"]
    unnamed = ok(await customer.upload("input", large.container + b"x"))["vorq"]["cid"]
    await Batch.of(customer, [first, wire(large) | {"container": None, "container_cid": cid}])
    await jobs_on_chain(node, 1)

    await node.collect_blobs(int(time.time()) + 9 * DAY)
    assert [bool(await node.blobs.find(each)) for each in (cid, unnamed)] == [True, False]
    await provider.claim(first.job_id)
    assert large.job_id in [job["job_id"] for job in await jobs_on_chain(node, 2)]


async def test_a_batch_expires_with_its_window_and_names_the_jobs_that_are_left(node, customer):
    await node.restart(max_open_orders=1)
    posted, held_back = await orders(customer, 2, expires_in=2 * HOUR)
    batch = await Batch.of(customer, [posted, held_back], completion_window="1h")
    await jobs_on_chain(node, 1)
    await node.chain.advance(HOUR + 1)
    done, _, errors = await batch.finished()
    assert (done["status"], done["completed_at"]) == ("expired", None)
    assert done["expired_at"] > done["expires_at"] == done["created_at"] + HOUR
    assert codes(errors) == ["expired", "order_expired"]
    assert [row["vorq"]["job_id"] for row in errors] == [posted.job_id, None]


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_restart_loses_no_line_that_was_on_its_way(node, customer, provider, cancelled):
    lines = await orders(customer, 3)
    await node.chain.automine(False)
    batch = await Batch.of(customer, lines)
    await eventually(lambda: node.outbox.queued == 3, timeout=60)
    if cancelled:
        ok(await batch.cancel())
    await node.restart()
    await node.chain.automine(True)
    await node.chain.mine()

    await jobs_on_chain(node, 3)
    for line in lines:
        await provider.claim(line.job_id)
        await provider.settle(line.job_id)
    done, output, errors = await batch.finished()
    assert (done["status"], errors) == ("cancelled" if cancelled else "completed", [])
    assert [row["vorq"]["job_id"] for row in output] == [line.job_id for line in lines]


async def test_lines_that_the_node_cannot_take_just_now_are_posted_later(node, customer):
    allowance = node.signer_rates.orders
    allowance.adjust(customer.address, -(10**9))
    batch = await Batch.of(customer, ["not JSON", *await orders(customer, 2)])

    async def is_held_up():
        return await node.database.read(batch_queries.lines_after, batch.id, 2, 1)

    await eventually(is_held_up, timeout=60)
    assert (await node.get("/evm/jobs"))["jobs"] == []
    allowance.adjust(customer.address, 10**9)
    await jobs_on_chain(node, 2)
    assert (await batch.read())["request_counts"] == {"total": 3, "completed": 0, "failed": 1}


async def test_a_batch_whose_file_is_lost_fails_and_says_why(node, customer):
    file = ok(await customer.upload("batch", b"{}"))
    await node.blobs.files.delete([(await node.blobs.find(file["vorq"]["cid"])).key])
    batch = Batch()
    batch.customer, batch.id = customer, ok(await create(customer, file["id"]))["id"]
    done, output, errors = await batch.finished()
    assert (done["status"], output, errors) == ("failed", [], [])
    assert [error["code"] for error in done["errors"]["data"]] == ["invalid_input_file"]


async def test_batches_are_their_owners_alone_and_are_listed_newest_first(node, customer):
    made = [(await Batch.of(customer, ["{}"] * lines)).id for lines in (1, 2, 3)]
    first = ok(await customer.request("GET", "/v1/batches", params={"limit": 2}))
    rest = ok(await customer.request("GET", "/v1/batches", params={"after": first["last_id"]}))
    assert [batch["id"] for batch in first["data"] + rest["data"]] == made[::-1]
    assert (first["first_id"], first["has_more"], rest["has_more"]) == (made[2], True, False)

    stranger, path = await node.new_customer(), f"/v1/batches/{made[0]}"
    assert ok(await stranger.request("GET", "/v1/batches"))["data"] == []
    assert (await stranger.request("GET", path)).status_code == 404
    assert (await stranger.request("POST", f"{path}/cancel")).status_code == 404
    assert refusal_of(await node.http.get(path)) == (401, "invalid_session")
    borrowed = await create(stranger, first["data"][0]["input_file_id"])
    assert refusal_of(borrowed) == (400, "invalid_input_file")


async def test_each_error_in_a_file_or_a_new_batch_has_its_code(customer):
    assert refusal_of(await customer.upload("batch", b" \r\n\n")) == (400, "empty_file")
    assert refusal_of(await customer.upload("batch", b"1\n" * 50_001)) == (400, "too_many_lines")
    assert refusal_of(await customer.upload("batch_output", b"1")) == (400, "invalid_purpose")
    assert ok(await customer.upload("batch", b"1\n\n" * 50_000))["vorq"]["lines"] == 50_000

    file_id, result_id = [ok(await customer.upload(p, b"{}"))["id"] for p in ("batch", "result")]
    for code, change in (
        ("invalid_endpoint", {"endpoint": "/v1/chat/completions"}),
        ("invalid_completion_window", {"completion_window": "2h"}),
        ("invalid_input_file", {"input_file_id": result_id}),
        (None, {"metadata": {str(n): "" for n in range(17)}}),
        (None, {"metadata": {"k" * 65: ""}}),
        (None, {"metadata": {"k": "v" * 513}}),
    ):
        assert refusal_of(await create(customer, file_id, **change)) == (400, code)
    largest = {f"{n:064}": "\0" * 512 for n in range(16)}
    assert ok(await create(customer, file_id, metadata=largest))["metadata"] == largest


@pytest.mark.parametrize(
    "content",
    [b"a\nb\n", b"a\nb", b"\xef\xbb\xbfa\r\nb\r\n", b"\n \ta\n" + b" \n" * 9000 + b"b\n\n"],
    ids=["clean", "no last newline", "BOM and CRLF", "blank lines"],
)
def test_a_file_has_the_same_lines_however_it_was_saved_and_from_wherever_it_is_resumed(content):
    first, second = reading.lines_of(io.BytesIO(content))
    assert (first.text.strip(), second.text.strip()) == (b"a", b"b")
    assert list(reading.lines_of(io.BytesIO(content), first.end)) == [second]


def test_an_overlong_line_is_one_bad_line(monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_BYTES", 4)
    read = list(reading.lines_of(io.BytesIO(b"1234\n12345\nlast")))
    assert [line.text for line in read] == [b"1234\n", None, b"last"]
    assert reading.order_in(read[1], "", HOUR, 6).code == "invalid_line"


@pytest.mark.parametrize(
    ("left", "open_orders", "patient", "expected"),
    [
        (50_000, 0, True, 512),
        (3, 0, True, 3),
        (50_000, 8_800, True, 192),
        (50_000, 8_937, True, 0),
        (50_000, 8_937, False, 63),
        (63, 8_937, True, 63),
        (50_000, 9_000, False, 0),
        (50_000, 9_999, True, 0),
    ],
)
def test_a_batch_posts_whole_transactions_within_its_share_of_the_limit(
    left, open_orders, patient, expected
):
    assert lines_to_post(left, open_orders, 10_000, patient=patient) == expected


async def test_a_plan_spends_each_providers_capacity_once(node, customer, provider):
    await node.curate("provider_registry", "setCapacityCeiling", provider.id, 10)
    dearer = await node.new_provider(rate_in=3_000_000)
    await provider.claim(await customer.post())
    await customer.post()
    await customer.post(designated=0)
    for each, model in product((provider, dearer), (CHAT, EMBEDDER)):
        await each.poll(model, free=0)

    asked = [
        {"model_id": CHAT, "lines": 5},
        {"model_id": EMBEDDER, "lines": 5},
        {"model_id": CHAT, "lines": 5, "max_rate_in": "2"},
        {"model_id": CHAT, "lines": 2000, "providers": [dearer.id]},
        {"model_id": 99, "lines": 1},
    ]
    models = [entry | {"units_in": 10, "units_out": 10} for entry in asked]
    body = {"completion_window": "1h", "models": models}
    response = await customer.request("POST", "/v1/batches", json=body)
    assert response.status_code == 402
    plan = response.json()["plan"]
    assert [{k: each[k] for k in ("model_id", "lines")} for each in plan] == [
        {k: entry[k] for k in ("model_id", "lines")} for entry in asked
    ]
    shares = [[(s["provider_id"], s["lines"]) for s in each["allocation"]] for each in plan]
    assert shares == [[(1, 5)], [(1, 3), (2, 2)], [], [(2, 998)], []]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 3), st.integers(0, 12)), max_size=6))
def test_a_plan_fills_the_cheapest_first_and_is_even_among_equals(lines, providers):
    rates, room = ({n: each[i] for n, each in enumerate(providers)} for i in (0, 1))
    offers = [
        Candidate(provider_id=n, box_key=bytes(32), rate_in=rate, rate_out=0)
        for n, rate in rates.items()
    ]
    entry = PlanEntry(model_id=1, lines=lines, units_in=1, units_out=1)
    got = Counter({share.provider_id: share.lines for share in allocate(entry, offers, room)})

    assert got.total() == min(lines, sum(room.values()))
    for n in room:
        assert got[n] <= room[n]
        if got[n] < room[n]:
            assert all(got[m] == 0 for m in room if rates[m] > rates[n])
            assert all(got[m] <= got[n] + 1 for m in room if rates[m] == rates[n])


async def test_a_rollback_before_the_report_fails_no_line(node, customer, provider, monkeypatch):
    first_unended, seen_ended = batch_queries.first_unended, []

    def before_a_rollback(db, *arguments):
        if seen_ended:
            return first_unended(db, *arguments)
        return seen_ended.append(True)

    monkeypatch.setattr(batch_queries, "first_unended", before_a_rollback)
    order = await customer.order()
    batch = await Batch.of(customer, [order])
    await eventually(lambda: seen_ended, timeout=90)
    await provider.claim(order.job_id)
    await provider.settle(order.job_id)
    _, output, errors = await batch.finished()
    assert ([row["vorq"]["job_id"] for row in output], errors) == ([order.job_id], [])


async def test_a_report_that_meets_a_full_disk_says_so_and_is_written_later(
    node, customer, provider, monkeypatch, caplog
):
    class OnAFullDisk(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(runner, "PAUSE_SECS", 0.02)
    order = await customer.order()
    batch = await Batch.of(customer, [order])
    await jobs_on_chain(node, 1)
    with monkeypatch.context() as disk:
        disk.setattr(node.blobs.quotas, "scratch", OnAFullDisk)
        await provider.claim(order.job_id)
        await provider.settle(order.job_id)
        await eventually(lambda: "No space left on device" in caplog.text, timeout=60)
    assert "Traceback" not in caplog.text
    _, output, errors = await batch.finished()
    assert ([row["vorq"]["job_id"] for row in output], errors) == ([order.job_id], [])


@pytest.mark.parametrize("is_undone", [False, True])
async def test_a_failed_line_is_reported_only_once_its_ending_is_confirmed(
    node, chain, proxy, customer, provider, three_confirmations, is_undone
):
    order = await customer.order()
    batch = await Batch.of(customer, [order])
    await jobs_on_chain(node, 1)
    await provider.claim(order.job_id)
    await chain.mine(3)
    snapshot, fail = await chain.snapshot(), await provider.fail_op(order.job_id)
    # Around the node, whose relayer would send it again after a reorg.
    await node.curate("job_registry", "fail", order.job_id, fail.issued_at, fail.signature)

    async def has_status(status):
        return (await batch.read())["status"] == status

    await eventually(lambda: has_status("finalizing"), timeout=60)
    looks = proxy.count("eth_blockNumber")
    await eventually(lambda: proxy.count("eth_blockNumber") > looks + 1, timeout=60)
    assert await has_status("finalizing")
    if is_undone:
        await chain.revert(snapshot)
    await chain.mine(5)
    if is_undone:
        await node.sync()
        await provider.settle(order.job_id)
    _, output, errors = await batch.finished()
    assert (len(output), len(errors)) == ((1, 0) if is_undone else (0, 1))


async def test_an_ending_that_comes_while_the_report_waits_is_not_reported_unconfirmed(
    node, chain, customer, provider, three_confirmations, monkeypatch
):
    order = await customer.order(expires_in=2 * HOUR)
    batch = await Batch.of(customer, [order], completion_window="1h")
    await jobs_on_chain(node, 1)
    await chain.advance(HOUR // 2)
    await node.sync()
    await provider.claim(order.job_id)
    waits = calls_of(monkeypatch, "has_unsettled_jobs")
    await chain.advance(HOUR // 2 + 600, mine=False)
    await eventually(lambda: waits, timeout=60)

    await chain.mine(2)
    await provider.fail(order.job_id)
    _, _, [row] = await batch.finished()
    assert "may yet be run and charged" in row["error"]["message"]


async def test_a_rollback_as_the_window_ends_hides_no_result(
    node, chain, customer, provider, monkeypatch
):
    apply, write_report, written = IndexWriter.apply, runner.write_report, asyncio.Event()

    async def held_up(*arguments):
        await written.wait()
        await apply(*arguments)

    async def from_an_empty_index(*arguments, **options):
        if not written.is_set():
            monkeypatch.setattr(IndexWriter, "apply", held_up)
            node.leader.follower.read_again()
            await eventually(lambda: node.rollbacks, timeout=60)
        try:
            return await write_report(*arguments, **options)
        finally:
            written.set()

    monkeypatch.setattr(runner, "write_report", from_an_empty_index)
    monkeypatch.setattr(runner, "PAUSE_SECS", 0.02)
    served, left = await orders(customer, 2, expires_in=2 * HOUR)
    batch = await Batch.of(customer, [served, left], completion_window="1h")
    await jobs_on_chain(node, 2)
    await provider.claim(served.job_id)
    await provider.settle(served.job_id)
    await chain.advance(HOUR + 1, mine=False)
    await asyncio.wait_for(written.wait(), 60)
    await node.sync()
    _, output, errors = await batch.finished()
    assert ([row["vorq"]["job_id"] for row in output], codes(errors)) == (
        [served.job_id],
        ["expired"],
    )


async def test_a_cancel_does_not_write_off_a_line_whose_post_a_reorg_has_moved(
    node, chain, proxy, customer, provider, three_confirmations, monkeypatch
):
    other = await node.new_customer()
    node.signer_rates.orders.adjust(other.address, -(10**9))
    moved, refused = await customer.order(), await other.order()
    rooms = iter([2])
    monkeypatch.setattr(runner, "lines_to_post", lambda *_, **__: next(rooms, 0))
    monkeypatch.setattr(runner, "POST_BACKOFF", Backoff(0.1, 0.1))
    await chain.mine(3)
    fork = await chain.snapshot()
    batch = await Batch.of(customer, [moved, refused])
    await jobs_on_chain(node, 1)
    await eventually(lambda: node.outbox.queued == 0, timeout=60)

    *_, post = (r for r in proxy.requests if r.method == "eth_sendRawTransaction")
    proxy.on("eth_sendRawTransaction", answer(HANG_UP))
    await chain.revert(fork)
    await chain.mine(2)
    await node.sync()
    ok(await batch.cancel())
    looks = calls_of(monkeypatch, "has_lines_in_flight")

    async def has_decided():
        return len(looks) > 2 or (await batch.read())["status"] in FINISHED

    await eventually(has_decided, timeout=60)
    await post.forward()
    proxy.heal()
    await jobs_on_chain(node, 1)
    await provider.claim(moved.job_id)
    await provider.settle(moved.job_id)
    _, output, errors = await batch.finished()
    assert ([row["vorq"]["job_id"] for row in output], codes(errors)) == (
        [moved.job_id],
        ["cancelled"],
    )


async def refused_in_a_block(node, proxy, customer, lines, monkeypatch):
    """A batch whose model is disabled just ahead of its transaction, and that transaction."""
    sent, noted = [], calls_of(monkeypatch, "note_outcomes")

    async def disable_first(request):
        if not sent:
            sent.append(request)
            await node.curate("provider_registry", "setModelEnabled", CHAT, False)
        return await request.forward()

    proxy.on("eth_sendRawTransaction", disable_first)
    batch = await Batch.of(customer, [*lines, "{}"])

    await eventually(lambda: noted, timeout=60)
    proxy.heal()
    return batch, sent[0]


@pytest.mark.both_databases
@pytest.mark.parametrize("count", [1, 2], ids=["reverted", "skipped"])
async def test_a_line_that_reverted_is_reported_with_its_job_if_a_reorg_posts_it(
    node, chain, proxy, customer, provider, three_confirmations, count, monkeypatch
):
    lines = await orders(customer, count)
    await chain.mine(3)
    fork = await chain.snapshot()
    batch, transaction = await refused_in_a_block(node, proxy, customer, lines, monkeypatch)
    assert (await batch.read())["request_counts"]["failed"] == 1

    await chain.revert(fork)
    await transaction.forward()
    await chain.mine(3)
    await node.sync()
    await jobs_on_chain(node, count)
    for line in lines:
        await provider.claim(line.job_id)
        await provider.settle(line.job_id)
    _, output, errors = await batch.finished()
    assert [row["vorq"]["job_id"] for row in output] == [line.job_id for line in lines]
    assert codes(errors) == ["invalid_line"]


@pytest.mark.both_databases
async def test_a_line_that_reverted_fails_only_once_its_order_has_expired(
    node, chain, proxy, customer, provider, three_confirmations, monkeypatch
):
    lines = await orders(customer, 2)
    batch, _ = await refused_in_a_block(node, proxy, customer, lines, monkeypatch)
    await chain.mine(5)
    await chain.advance(HOUR - 120)
    await node.sync()
    running = await batch.read()
    assert (running["status"], running["request_counts"]["failed"]) == ("in_progress", 1)

    await chain.advance(240)

    async def mine_until_finished():
        await chain.mine()
        return (await batch.read())["status"] in FINISHED

    await eventually(mine_until_finished, timeout=60)
    done, _, errors = await batch.finished()
    assert done["status"] == "completed"
    assert codes(errors) == ["ModelDisabled", "ModelDisabled", "invalid_line"]
    assert [row["vorq"]["job_id"] for row in errors] == [None] * 3


@pytest.mark.parametrize("crashes", [1, 2])
async def test_a_file_that_keeps_stopping_the_node_is_set_aside_and_others_go_on(
    node, customer, monkeypatch, crashes
):
    reads = []

    def parse(line, *arguments):
        if b"fatal" in line.text and len(reads) < crashes:
            reads.append(line)
            raise MemoryError
        return reading.order_in(line, *arguments)

    monkeypatch.setattr("piecework.node.batches.posting.order_in", parse)
    batch = await Batch.of(customer, ['"fatal"'])
    for count in range(crashes):
        await eventually(lambda count=count: len(reads) > count, timeout=60)
        _, _, errors = await (await Batch.of(customer, ["{}"])).finished()
        assert codes(errors) == ["invalid_line"]
        await node.restart()
    done, _, errors = await batch.finished()
    if crashes == 1:
        assert (done["status"], codes(errors)) == ("completed", ["invalid_line"])
    else:
        assert done["status"] == "failed"
        assert "has set it aside" in done["errors"]["data"][0]["message"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (json.dumps([{"a": 1}], indent=2).encode(), "JSON array"),
        (json.dumps({"a": 1}, indent=2).encode(), "indented"),
        ("{}".encode("utf-16"), "UTF-16"),
    ],
    ids=["array", "indented", "wide"],
)
async def test_a_file_that_is_not_jsonl_is_rejected_with_the_cause(customer, content, said):
    refused = await customer.upload("batch", content)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "invalid_input_file")
    assert said in refused.json()["error"]["message"]


async def test_without_a_key_no_earlier_batch_is_looked_for(customer, monkeypatch):
    looks = calls_of(monkeypatch, "owned")
    batch = await Batch.of(customer, ["{}"])
    assert looks == []
    await batch.read()
    assert len(looks) == 1


async def test_a_request_that_is_repeated_while_its_batch_runs_makes_no_second_one(node, customer):
    file_id = ok(await customer.upload("batch", jsonl([await customer.order()])))["id"]

    async def created(**changes):
        return ok(await create(customer, file_id, **changes))["id"]

    at_once = await asyncio.gather(created(), created())
    await jobs_on_chain(node, 1)
    (first,) = {*at_once, await created()}
    assert await created(metadata={"run": "2"}) != first
    ok(await customer.request("POST", f"/v1/batches/{first}/cancel"))
    assert await created() != first


async def test_a_request_that_is_repeated_with_its_key_makes_no_second_batch(node, customer):
    async def keyed(actor, lines):
        file_id = ok(await actor.upload("batch", jsonl(lines)))["id"]
        body = {"input_file_id": file_id, "endpoint": "/v1/responses", "completion_window": "24h"}
        return await actor.request("POST", "/v1/batches", {"idempotency-key": "monday"}, json=body)

    lines = [await customer.order()]
    at_once = await asyncio.gather(keyed(customer, lines), keyed(customer, lines))
    await jobs_on_chain(node, 1)
    ids = {ok(each)["id"] for each in (*at_once, await keyed(customer, lines))}
    assert [each["id"] for each in ok(await customer.request("GET", "/v1/batches"))["data"]] == [
        *ids
    ]
    assert refusal_of(await keyed(customer, ["{}"])) == (400, "key_reused")
    assert ok(await keyed(await node.new_customer(), ["{}"]))["id"] not in ids
