"""Faults that are planted in a sound run's evidence, each with the check that must catch it."""

from dataclasses import replace

from tests.simulation import books, checks
from tests.simulation.evidence import Undone
from tests.simulation.parts import Life
from tests.simulation.workload import LISTENERS, PLAINTEXT
from tests.support.proxy import API_KEY

PLANTED = []


def caught_by(check, complaint):
    return lambda plant: PLANTED.append((check, plant, complaint))


def a_line(evidence):
    return evidence.jobs[evidence.rows[0]["response"]["request_id"]]


def reports(evidence):
    """What a client said of a job that it saw served, and that job."""
    for errands in evidence.errands.values():
        for events in errands.values():
            if events.get("ended", {}).get("right") and events["ended"]["kind"] != "cancelled":
                return events, evidence.jobs[events["acknowledged"]["job_id"]]
    raise AssertionError("no client was served")


def remove(evidence, *events):
    evidence.events = [event for event in evidence.events if event not in events]


def first_run(evidence):
    runs = evidence.named("automation_registry", "Ran")
    return next(run for run in runs if run.args["id"] == LISTENERS + 1)


def first_log(evidence):
    return evidence.named("event_trigger", "Used")[0]


def a_call(evidence):
    """What a client said of a call that was answered."""
    return next(told for _, told, _ in evidence.told("answered") if told["kind"] == "plain call")


@caught_by(checks.every_job_ended_once, "is not on chain")
def an_acknowledged_job_is_lost(evidence):
    remove(evidence, *reports(evidence)[1].events)


@caught_by(checks.every_job_ended_once, ": Posted Claimed")
def a_job_stays_claimed(evidence):
    remove(evidence, a_line(evidence).first("Settled"))


@caught_by(checks.every_job_ended_once, "Settled Settled")
def a_job_ends_twice(evidence):
    evidence.events.append(a_line(evidence).first("Settled"))


@caught_by(checks.what_could_be_served_was, "is expired")
def a_job_expires_unserved(evidence):
    remove(evidence, *reports(evidence)[1].events[1:])
    evidence.time += 86_400


@caught_by(checks.what_could_be_served_was, "was paid for")
def a_result_is_wrong(evidence):
    reports(evidence)[0]["ended"]["right"] = False


@caught_by(checks.what_could_be_served_was, "never learned")
def a_result_is_never_read(evidence):
    del reports(evidence)[0]["ended"]


@caught_by(checks.what_was_refused_did_not_happen, "it is on chain")
def a_refused_order_is_posted(evidence):
    events, _ = reports(evidence)
    events["refused"] = events.pop("acknowledged")


@caught_by(checks.nothing_was_paid_twice, "batch paid 2 times")
def a_line_gets_a_second_job(evidence):
    evidence.events += another_job_like(a_line(evidence))


def another_job_like(job):
    return [replace(event, args=event.args | {"jobId": bytes(32)}) for event in job.events]


def a_cancel_of(job):
    settled = job.first("Settled")
    return replace(settled, name="Ended", args={"jobId": settled.args["jobId"], "cause": 2})


@caught_by(checks.nothing_was_paid_twice, "batch paid 2 times")
def a_job_is_claimed_anew_after_a_reorg_undid_its_cancel(evidence):
    evidence.events += another_job_like(job := a_line(evidence))
    evidence.undone = [Undone(a_cancel_of(job), frozenset([job.first("Claimed").tx_hash]))]
    assert not [*checks.nothing_was_paid_twice(evidence)], "an older claim is excused"
    evidence.undone = [Undone(a_cancel_of(job), frozenset())]


@caught_by(checks.nothing_was_paid_twice, "batch paid 2 times")
def a_job_is_served_after_a_reorg_undid_its_hand_back(evidence):
    evidence.events += another_job_like(job := a_line(evidence))
    cancel = a_cancel_of(job)
    hand_back = replace(cancel, args=cancel.args | {"cause": 3})
    evidence.undone = [Undone(hand_back, frozenset([job.first("Claimed").tx_hash]))]


@caught_by(books.costs_add_up_to_what_left_the_wallet, "batch paid -")
def a_cost_is_told_that_no_reorg_took_back(evidence):
    job, another = a_line(evidence), reports(evidence)[1]
    remove(evidence, *job.events[1:])
    evidence.events.append(a_cancel_of(job))
    evidence.tokens["batch"] += sum(books.payouts(job))
    evidence.undone = [Undone(job.first("Settled"), frozenset())]
    assert "batch paid" not in "".join(books.costs_add_up_to_what_left_the_wallet(evidence))
    evidence.undone = [Undone(another.first("Settled"), frozenset())]


@caught_by(checks.nothing_was_paid_twice, "moved 2 times")
def a_deposit_is_made_twice(evidence):
    evidence.events.append(evidence.named("job_registry", "Deposited")[0])


@caught_by(checks.every_line_has_its_answer, "has no answer")
def a_row_is_missing(evidence):
    evidence.rows.pop()


@caught_by(checks.every_line_has_its_answer, "wrong answer")
def two_rows_are_swapped(evidence):
    first, second = evidence.rows[:2]
    first["response"], second["response"] = second["response"], first["response"]


@caught_by(checks.every_line_has_its_answer, "the node's batch")
def the_node_miscounts_a_batch(evidence):
    reports(evidence)[0]["closed"] = {"status": "completed", "completed": 0, "failed": 2}


@caught_by(checks.no_automation_ran_twice, "twice for one due time")
def a_run_is_repeated(evidence):
    evidence.events.append(first_run(evidence))


@caught_by(checks.no_automation_ran_twice, "and paid 4")
def a_call_is_made_without_a_run(evidence):
    evidence.tokens[evidence.automations[LISTENERS].payee] += 1


@caught_by(checks.due_automations_ran, "should run")
def a_run_is_missed(evidence):
    remove(evidence, first_run(evidence))


@caught_by(books.money_is_conserved, "client-1 has")
def one_unit_goes_to_the_wrong_party(evidence):
    evidence.tokens["client-1"] -= 1
    evidence.tokens["treasury"] += 1


@caught_by(books.money_is_conserved, "job_registry has")
def the_registry_is_short(evidence):
    evidence.tokens["job_registry"] -= 1


@caught_by(books.money_is_conserved, "escrow has")
def the_escrow_pays_a_worker_too_much(evidence):
    evidence.tokens["escrow"] -= 1
    evidence.tokens["worker-1"] += 1


@caught_by(books.money_is_conserved, "keeper-2 has")
def a_reward_goes_to_the_wrong_keeper(evidence):
    evidence.earned_on_logs["keeper-1"] -= 1
    evidence.earned_on_logs["keeper-2"] += 1


@caught_by(checks.no_log_ran_a_job_twice, "runs too many")
def a_log_is_used_twice(evidence):
    evidence.events.append(first_log(evidence))


@caught_by(checks.no_log_ran_a_job_twice, "for logs of")
def a_listener_pays_without_a_log(evidence):
    evidence.tokens[evidence.automations[0].payee] += 1


@caught_by(checks.due_logs_ran, "missed")
def a_log_is_missed(evidence):
    remove(evidence, first_log(evidence))


@caught_by(checks.routed_requests_were_answered_rightly, "wrong answer")
def a_call_has_a_wrong_answer(evidence):
    a_call(evidence)["right"] = False


@caught_by(checks.routed_requests_were_answered_rightly, "over 0 jobs")
def a_run_reports_a_cost_that_no_job_had(evidence):
    a_call(evidence)["kind"] = "fickle run"


@caught_by(books.channels_paid_what_was_charged, "and ended as")
def a_channel_is_not_refunded(evidence):
    remove(evidence, *evidence.named("escrow", "Refunded"))


@caught_by(books.channels_paid_what_was_charged, "has no deposit")
def a_worker_serves_for_nothing(evidence):
    evidence.charged["0x00"] = 1


@caught_by(books.each_call_was_charged_once, "wrong charge")
def a_receipt_is_one_unit_too_high(evidence):
    a_call(evidence)["receipt"]["charge"] += 1


@caught_by(books.each_call_was_charged_once, "batch was charged")
def a_line_is_charged_one_unit_more(evidence):
    channel_id = next(key for key, each in evidence.channels.items() if each.payer == "batch")
    evidence.charged[channel_id] = evidence.charged.get(channel_id, 0) + 1


@caught_by(books.usage_is_what_left_the_wallet, "and its usage is")
def usage_is_one_unit_short(evidence):
    evidence.reports["statement"][0]["spent"] -= 1


@caught_by(books.costs_add_up_to_what_left_the_wallet, "batch paid")
def a_row_understates_its_cost(evidence):
    evidence.rows[0]["cost"] -= 1_000


@caught_by(books.honest_providers_are_not_blocked, "blocked one that overcharged")
def a_worker_is_blocked(evidence):
    evidence.reports["statement"][0]["blocked"].append("overcharged")


@caught_by(checks.the_index_equals_a_fresh_sync, "the node's automation_events differ")
def the_node_misses_a_log(evidence):
    evidence.indexes["node-1"]["automation_events"].pop()


@caught_by(checks.the_index_equals_a_fresh_sync, "keeper-2's index differs")
def a_keeper_keeps_an_undone_log(evidence):
    evidence.indexes["keeper-2"]["events"].add(("1", "from another fork"))


@caught_by(checks.no_sound_index_was_repaired, "blamed an endpoint")
def the_audit_raises_a_false_alarm(evidence):
    evidence.struck.clear()
    evidence.lives["node-1"][0].lines.append("The RPC endpoint had left out logs: reading again.")


@caught_by(checks.queues_are_empty, "outbox: 1 left")
def an_operation_stays_queued(evidence):
    evidence.queues["node-1's outbox"] += 1


@caught_by(checks.nothing_needed_repair, "ended by itself")
def a_worker_crashes(evidence):
    evidence.lives["worker-1"].insert(0, Life(["Serving"], status=1))


@caught_by(checks.nothing_needed_repair, "is not at work")
def a_keeper_cannot_start_again(evidence):
    evidence.lives["keeper-1"].append(Life(["error: its state is damaged"], status=1))


@caught_by(checks.logs_are_clean, "logged a key, an input or the RPC URL")
def the_url_is_logged(evidence):
    evidence.lives["node-1"][0].lines.append(f"http://127.0.0.1/v2/{API_KEY}")


@caught_by(checks.logs_are_clean, "logged a key, an input or the RPC URL")
def a_result_is_logged(evidence):
    evidence.lives["worker-1"][0].lines.append(PLAINTEXT.upper())


@caught_by(checks.logs_are_clean, "logged a traceback")
def a_traceback_is_logged(evidence):
    evidence.lives["batch"].append(Life(["Traceback (most recent call last):"]))
