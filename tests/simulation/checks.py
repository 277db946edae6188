"""What must hold after a run. Each check takes the evidence, and yields what is wrong in it."""

import re
import signal
from collections import Counter

from tests.simulation import books, workload
from tests.simulation.chain import KEEPERS

_ENDINGS = {
    "refused": {"failed"},
    "cancelled": {"cancelled", "settled"},
    "lapsing": {"expired"},
    "abandoned": {"reclaimed", "expired"},
}
# What a part logs once it is at work. Before that, it may give up on a chain or a node that fails.
_AT_WORK = {"node": "The node is at", "worker": "Serving", "keeper": "Keeping automations"}


def every_job_ended_once(evidence):
    jobs = evidence.jobs
    for customer, report, _ in evidence.told("acknowledged"):
        # A reorg can undo the post of an order that expires before it is mined again.
        if report["job_id"] not in jobs and report["kind"] not in ("lapsing", "abandoned"):
            yield f"{report['job_id']} was acknowledged to {customer}, and is not on chain"
    for job_id, job in jobs.items():
        steps = " ".join(event.name for event in job.events)
        if not job.ending or not re.fullmatch("Posted( Claimed)?( Settled| Ended)?", steps):
            yield f"{job_id}, {job.payer}'s {job.tag}, did not end once: {steps}"


def what_could_be_served_was(evidence):
    jobs, excuses = evidence.jobs, _excuses(evidence)
    for customer, report, events in evidence.told("acknowledged"):
        job, told = jobs.get(report["job_id"]), events.get("ended", {})
        if job is None:
            continue
        what = f"{customer}'s {report['kind']} job {report['job_id']}"
        excused = job.ending == "failed" and told.get("code") in excuses
        if job.overturned and told.get("ending") == job.overturned and told.get("right", True):
            continue
        if job.ending not in _ENDINGS.get(report["kind"], {"settled"}) and not excused:
            yield f"{what} is {job.ending}, and its client was told {told}"
        elif report["kind"] != "abandoned" and not told:
            yield f"{what} is {job.ending}, and its client never learned that"
        elif job.ending == "settled" and (told.get("right"), told.get("cost")) != (
            True,
            sum(books.payouts(job)),
        ):
            yield f"{what} was paid for, and its client was told {told}"
    if not any(job.ending == "settled" for job in jobs.values()):
        yield "no job was served at all"


def routed_requests_were_answered_rightly(evidence):
    for customer, report, _ in evidence.told("answered"):
        what, tag = f"{customer}'s {report['kind']}", workload.tag_of(report["number"])
        if not report["right"] or report["kind"].startswith("refused"):
            yield f"{what} has a wrong answer: {report}"
        if report["kind"].endswith("run"):
            jobs = [
                job for job in evidence.jobs.values() if (job.payer, job.tag) == (customer, tag)
            ]
            paid = sum(sum(books.payouts(job)) for job in jobs)
            if paid - report["cost"] not in books.misstatements(jobs):
                yield f"{what} {tag} cost {paid} over {len(jobs)} jobs, and not {report['cost']}"


def _excuses(evidence):
    """The codes with which the manual lets a worker hand back a job that it could serve."""
    workers = [lives for name, lives in evidence.lives.items() if name.startswith("worker")]
    if any(signal.SIGTERM in life.signals for lives in workers for life in lives):
        return {"worker_stopping", "worker_crashed"}
    return {"worker_crashed"} if any(len(lives) > 2 for lives in workers) else set()


def _moves(evidence):
    return Counter(
        (evidence.names[event.args["owner"]], event.args["amount"])
        for event in evidence.named("job_registry", "Deposited", "Withdrawn")
    )


def what_was_refused_did_not_happen(evidence):
    """Whoever is told that nothing was done will ask again."""
    done = {(job.payer, job.tag) for job in evidence.jobs.values()} | _moves(evidence).keys()
    for customer, report, _ in evidence.told("refused"):
        if (customer, workload.tag_of(report["number"])) in done:
            yield f"{customer} was told {report}, and it is on chain"


def nothing_was_paid_twice(evidence):
    settled = [job for job in evidence.jobs.values() if job.first("Settled")]
    paid = Counter((job.payer, job.tag) for job in settled if not job.overturned)
    for (payer, tag), times in paid.items():
        if times > 1:
            yield f"{payer} paid {times} times for its {tag}"
    moves = _moves(evidence)
    yield from (f"{move} was moved {times} times" for move, times in moves.items() if times > 1)
    for customer, report, _ in evidence.told("moved"):
        if not moves[customer, report["amount"]]:
            yield f"{customer}'s {report['kind']} of {report['amount']} is not on chain"


def every_line_has_its_answer(evidence):
    jobs, rows = evidence.jobs, {row["custom_id"]: row for row in evidence.rows}
    called = {(evidence.names[call["payer"]], call["tag"]) for call in evidence.reports["called"]}
    for number in range(evidence.batches * workload.LINES_IN_A_BATCH):
        row = rows.get(str(number), {})
        if not (response := row.get("response")):
            yield f"line {number} has no answer: {row.get('error')}"
            continue
        job, text = jobs.get(response["request_id"]), workload.line_text(number)
        if response["body"]["choices"][0]["message"]["content"] != workload.answer_to(text):
            yield f"line {number} has a wrong answer"
        if ("batch", workload.tag_of(number)) in called and job is None:
            continue
        was_settled = job is not None and "settled" in (job.ending, job.overturned)
        if not was_settled or job.tag != workload.tag_of(number):
            yield f"line {number} names {response['request_id']}, which is not its settled job"
    for _, report, events in evidence.told("closed"):
        job = jobs.get(events["acknowledged"]["job_id"])
        served = int(job is not None and job.ending == "settled")
        counts = (report["status"], report["completed"], report["failed"])
        if counts != ("completed", served, 2 - served):
            yield f"the node's batch of {events['acknowledged']['job_id']} ended as {counts}"


def _automations(evidence, listeners=False):
    events = evidence.named("automation_registry", "Created", "Ran", "Ended")
    for number, wanted in enumerate(evidence.automations, start=1):
        if (wanted.runs is None) == listeners:
            yield number, wanted, [event for event in events if event.args["id"] == number]


def no_automation_ran_twice(evidence):
    for number, wanted, events in _automations(evidence):
        times = [event.args["ranAt"] for event in events if event.name == "Ran"]
        paid = evidence.tokens.get(wanted.payee, 0)
        if len(times) > wanted.runs or paid != len(times):
            yield f"automation {number} ran {len(times)} times of {wanted.runs}, and paid {paid}"
        dues = {(time - events[0].args["createdAt"]) // (wanted.every or 1) for time in times}
        if len(dues) < len(times):
            yield f"automation {number} ran twice for one due time: {times}"


def due_automations_ran(evidence):
    for number, wanted, events in _automations(evidence):
        steps = [event.name for event in events]
        if steps != ["Created", *["Ran"] * wanted.runs, "Ended"]:
            yield f"automation {number} should run {wanted.runs} times and end, and has {steps}"


def _listeners(evidence):
    """Each one, with the rings that must run it and the positions of the logs that did."""
    for number, wanted, events in _automations(evidence, listeners=True):
        since = events[0].args["createdAt"] if events else evidence.time
        due = [r for r in evidence.rings if r.time > since and r.amount >= workload.LOUD]
        marks = (event.args for event in evidence.named("event_trigger", "Used"))
        yield number, wanted, due, [mark["position"] for mark in marks if mark["id"] == number]


def no_log_ran_a_job_twice(evidence):
    for number, wanted, due, used in _listeners(evidence):
        if extra := Counter(used) - Counter(ring.position for ring in due):
            yield f"automation {number} had runs too many, for the logs at {sorted(extra)}"
        owed = sum(ring.amount for ring in due if ring.position in used)
        if (paid := evidence.tokens.get(wanted.payee, 0)) != owed:
            yield f"automation {number} paid {paid} for logs of {owed}"


def due_logs_ran(evidence):
    for number, _, due, used in _listeners(evidence):
        yield from (f"automation {number} missed {r}" for r in due if r.position not in used)


def the_index_equals_a_fresh_sync(evidence):
    ours, fresh = evidence.indexes["node-1"], evidence.indexes["fresh-node"]
    if len(fresh["jobs"] or ()) != len(evidence.jobs):
        yield "the fresh node does not have the chain's jobs"
    for table, rows in fresh.items():
        if differing := (ours[table] or set()) ^ (rows or set()):
            yield f"the node's {table} differ in {len(differing)} rows, such as {min(differing)}"
    fresh = evidence.indexes["fresh-keeper"]
    if not fresh["events"]:
        yield "the fresh keeper has read nothing"
        return
    for name in KEEPERS:
        ours = evidence.indexes[name]["events"] or set()
        # A keeper drops the events of what finished long ago.
        dropped = {subject for (subject,) in fresh["finished"]} - {subject for subject, _ in ours}
        if differing := ours ^ {row for row in fresh["events"] if row[0] not in dropped}:
            yield f"{name}'s index differs in {len(differing)} events, such as {min(differing)}"


def no_sound_index_was_repaired(evidence):
    for name, lives in evidence.lives.items():
        lines = (line for life in lives for line in life.lines)
        if not evidence.struck["rpc lag"] and any("had left out logs" in line for line in lines):
            yield f"{name} blamed an endpoint that had left out nothing"


def queues_are_empty(evidence):
    yield from (f"{queue}: {size} left" for queue, size in evidence.queues.items() if size)
    yield from (f"{name}'s nonce {nonce} is still in the pool" for name, nonce in evidence.waiting)


def nothing_needed_repair(evidence):
    """A part ends only when it is made to, and starting it again is all that it needs."""
    for name, lives in evidence.lives.items():
        at_work = _AT_WORK.get(name.removeprefix("fresh-").partition("-")[0])
        if at_work is None:
            if lives[-1].status != 0:
                yield f"{name} did not finish: {lives[-1].lines[-1:]}"
            continue
        worked = [any(at_work in line for line in life.lines) for life in lives]
        if lives[-1].status is not None or not worked[-1]:
            yield f"{name} is not at work: {lives[-1].lines[-1:]}"
        for life, did_work in zip(lives[:-1], worked, strict=False):
            if did_work and not (life.signals or life.disk_was_full):
                yield f"{name} ended by itself, with status {life.status}: {life.lines[-1:]}"


def logs_are_clean(evidence):
    for name, lives in evidence.lives.items():
        for life in lives:
            text = "\n".join(life.lines).lower()
            if any(secret in text for secret in evidence.secrets):
                yield f"{name} logged a key, an input or the RPC URL"
            if "traceback (most recent call last)" in text:
                yield f"{name} logged a traceback"


WORK_IS_DONE = (every_job_ended_once, due_automations_ran)
ALL = (
    *WORK_IS_DONE,
    the_index_equals_a_fresh_sync,
    queues_are_empty,
    what_could_be_served_was,
    what_was_refused_did_not_happen,
    nothing_was_paid_twice,
    every_line_has_its_answer,
    no_automation_ran_twice,
    no_log_ran_a_job_twice,
    due_logs_ran,
    routed_requests_were_answered_rightly,
    books.money_is_conserved,
    books.channels_paid_what_was_charged,
    books.each_call_was_charged_once,
    books.usage_is_what_left_the_wallet,
    books.costs_add_up_to_what_left_the_wallet,
    books.honest_providers_are_not_blocked,
    no_sound_index_was_repaired,
    nothing_needed_repair,
    logs_are_clean,
)


def violations(evidence, checks=ALL):
    return [f"{check.__name__}: {wrong}" for check in checks for wrong in check(evidence)]
