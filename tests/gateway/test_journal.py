"""What the gateway records of channels survives a kill, and expires."""

import asyncio
import shutil
import time
from types import SimpleNamespace

import pytest

from piecework.gateway import channel_records, journal
from piecework.gateway.channel_records import ChannelCallRecord, ChannelRecords
from piecework.gateway.records import PERIOD_SECS, RETRY_WINDOW_SECS, BadRecords
from tests.support import eventually


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time() // 60 * 60)
    for module in (channel_records, journal):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def record(name, **fields):
    return ChannelCallRecord(id=name, fingerprint="f", request_id=b"\xff" * 32, **fields)


async def test_each_write_survives_a_kill_also_beside_one_that_was_cut_short(tmp_path):
    """The kill is a copy of the folder."""
    (folder := tmp_path / "live").mkdir()
    async with ChannelRecords.open(folder) as records:
        records.save(record("flushed", retries=1))
        records.add_signed(10**30)
    async with ChannelRecords.open(folder) as records:
        records.save(record("flushed", retries=2))
        [path] = folder.glob("*.journal")
        with path.open("ab") as file:
            file.write(b'\n["torn","f",9\0\0')
        records.save(late := record("late"))
        records.add_signed(5)
        killed = shutil.copytree(folder, tmp_path / "killed")
    for _ in range(2):
        async with ChannelRecords.open(killed) as records:
            found = {each.id: each.retries for each in records.alike("f")}
            assert (found, records.get("late")) == ({"flushed": 2, "late": 0}, late)
            assert records.signed() == 10**30 + 5
    assert not list(killed.glob("*.journal"))


async def test_a_write_during_a_flush_is_not_lost_or_overtaken(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FLUSH_SECS", 0)
    async with ChannelRecords.open(tmp_path) as records:
        for n in range(200):
            records.save(record("one", retries=n))
            await asyncio.sleep(0)
            assert records.get("one").retries == n
        await eventually(lambda: not list(tmp_path.glob("*.journal")))
    async with ChannelRecords.open(tmp_path) as records:
        assert records.get("one").retries == 199


async def test_a_call_is_known_for_the_retry_window_and_a_key_for_a_day(tmp_path, clock):
    start = clock.now
    async with ChannelRecords.open(tmp_path) as records:
        records.save(record("plain", seen_at=start))
        records.save(record("key:1", ordered_at=start, seen_at=start + 500))
        for name, lifetime in (("plain", RETRY_WINDOW_SECS), ("key:1", PERIOD_SECS)):
            clock.now = start + lifetime - 1
            assert records.get(name).id == name
            clock.now += 1
            assert (records.get(name), records.alike("f")) == (None, [])


async def test_what_is_signed_counts_for_a_day_and_no_more_than_that_is_given_back(tmp_path, clock):
    start = clock.now
    async with ChannelRecords.open(tmp_path) as records:
        records.add_signed(100)
        clock.now += 3_600
        records.add_signed(10)
        records.add_signed(-30)
    async with ChannelRecords.open(tmp_path) as records:
        clock.now = start + PERIOD_SECS + 59
        assert records.signed() == 80
        clock.now += 1
        assert records.signed() == 0
        records.add_signed(-80)
        records.add_signed(7)
        assert records.signed() == 7


async def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "channel-calls.sqlite").write_bytes(b"damaged" * 100)
    with pytest.raises(BadRecords, match=r"channel-calls\.sqlite cannot be used"):
        async with ChannelRecords.open(tmp_path):
            pass
