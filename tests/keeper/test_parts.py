"""The keeper's decisions and its index, with no chain."""

import contextlib
import sqlite3
from dataclasses import astuple

import pytest

from piecework.chain.abi.events import Event
from piecework.chain.rpc.blocks import BlockRef
from piecework.keeper.deadlines import ComputeJob
from piecework.keeper.index import EventIndex
from piecework.keeper.spending import Spending
from piecework.keeper.state import KeeperStateError
from piecework.keeper.timers import AFTER_FAILURE, Timers

DAY = 86_400


def test_a_timer_fires_once_at_its_latest_setting():
    timers = Timers()
    for at in range(1_000, 0, -1):
        timers.set(1, at + 9)
    timers.set(2, 5)
    timers.set(2, None)
    assert timers.take_due(9) == []
    assert timers.take_due(10) == [1]
    assert timers.take_due(10**9) == []


def test_a_dead_job_is_tried_a_few_hundred_times_a_day():
    waits = [AFTER_FAILURE.delay(failures) for failures in range(1, 300)]
    assert waits[:3] == [1, 2, 4]
    assert sum(waits) > DAY


def test_a_compute_job_is_overdue_only_after_its_deadline():
    assert ComputeJob(sla_secs=60, expires_at=5).overdue_at is None
    assert ComputeJob(sla_secs=60, expires_at=5, claimed_at=100).overdue_at == 161


def test_small_gains_between_large_losses_do_not_clear_a_record():
    spending = Spending()
    for _ in range(3):
        spending.note_loss([1], 100, now=0, limit=10**6)
        spending.note_gain(1, 1)
    assert spending.debts[1].rests_until == 64
    spending.note_gain(1, 296)
    assert 1 in spending.debts
    spending.note_gain(1, 1)
    assert spending.debts == {}


def test_one_job_counts_for_a_quarter_of_the_loss_limit_and_for_a_day():
    spending = Spending()
    for _ in range(9):
        spending.note_loss([1], 200, now=0, limit=1_000)
    assert (spending.losses.at(DAY), spending.losses.at(DAY + 3_600)) == (250, 0)


def test_lost_races_delay_a_job_for_minutes_until_they_have_cost_a_quarter_of_the_limit():
    spending, rests = Spending(), []
    for _ in range(27):
        spending.note_loss([1], 10, now=0, limit=800, raced=True)
        rests.append(spending.debts[1].rests_until)
    assert rests[:20] == [2**n for n in range(9)] + [300] * 11
    assert rests[20:] == [300, 300, 300, 512, 4_096, 32_768, DAY]
    assert spending.losses.at(0) == 200


def test_four_jobs_cannot_pass_the_loss_limit_and_a_fifth_passes_it_for_six_hours():
    spending = Spending()
    for job_id in range(4):
        spending.note_loss([job_id], 10**9, now=0, limit=2_400, raced=True)
    assert not spending.is_past(2_400, now=0)
    spending.note_loss([4], 10**9, now=0, limit=2_400, raced=True)
    assert [spending.is_past(2_400, now) for now in (0, 21_599, 21_600)] == [True, True, False]
    assert Spending().is_past(0, now=0)


def test_shared_blame_costs_no_long_backoff_and_lapses():
    spending = Spending()
    spending.note_loss([1, 2], 10**9, now=0, limit=1_000)
    assert [debt.rests_until for debt in spending.debts.values()] == [1, 1]
    assert not spending.forgive(DAY + 1)
    assert spending.forgive(DAY + 2)
    assert spending.debts == {}


def event(block):
    args = {"values": (2**256 - 1,), "definition": b"\x00\xff'", "text": "\n"}
    return Event("Defined", args, "0xaa", block, "0xbb", 0, "0xcc", 1)


def test_the_index_keeps_an_ended_job_for_as_long_as_a_reorg_could_bring_it_back(tmp_path):
    with contextlib.closing(EventIndex(tmp_path / "index.db")) as index:
        index.append([("alive", event(0)), ("ended", event(1))], [], BlockRef(1, "a"))
        index.append([("ended", event(2))], ["ended"], BlockRef(2, "b"))
        for block in range(3, 257):
            index.append([], [], BlockRef(block, "c"))
        assert index.rollback(index.checkpoints()[-1]) == ["ended"]
        assert list(index.events_of("ended")) == [event(1)]

        index.append([("ended", event(2))], ["ended"], BlockRef(2, "b"))
        for block in range(3, 258):
            index.append([], [], BlockRef(block, "c"))
        assert list(index.events()) == [event(0)]


def write_old_index(path, text):
    EventIndex(path).close()
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA user_version = 0")
        db.execute("INSERT INTO events VALUES ('1', 1, 0, ?)", [text])


def test_events_saved_as_python_literals_are_converted_exactly(tmp_path):
    old = event(1)
    old.args.update(nested=((b"", -1), ()), hex="00", flag=True)
    write_old_index(tmp_path / "index.db", repr(astuple(old)))
    for _ in range(2):
        with contextlib.closing(EventIndex(tmp_path / "index.db")) as index:
            assert repr(list(index.events())) == repr([old])


def test_an_old_index_with_a_damaged_event_says_that_it_can_be_deleted(tmp_path):
    write_old_index(tmp_path / "index.db", "('Defined', {")
    with pytest.raises(KeeperStateError, match="delete it"):
        EventIndex(tmp_path / "index.db")


def test_a_damaged_index_says_that_it_can_be_deleted(tmp_path):
    (tmp_path / "index.db").write_bytes(b"not a database" * 100)
    with pytest.raises(KeeperStateError, match="delete it"):
        EventIndex(tmp_path / "index.db")
