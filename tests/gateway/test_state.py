import asyncio
import sqlite3
import stat
from contextlib import closing
from types import SimpleNamespace

import pytest

from piecework.gateway import records as records_module
from piecework.gateway.access import GatewaySettings, find_token
from piecework.gateway.records import (
    PERIOD_SECS,
    RETRY_WINDOW_SECS,
    BadRecords,
    CallRecord,
    CallRecords,
    DamagedRecord,
)
from piecework.gateway.retries import Attempt, attempt_of, call_abandoned, call_retried
from piecework.protocol.errors import InvalidInput
from tests.support.commands import BIN, environment

OWNER = (1, "0xregistry", "0xwallet")


def test_a_cost_counts_for_a_period_after_its_job_ends_and_until_then(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: 100 + PERIOD_SECS - 1)
    monkeypatch.setattr(records_module, "time", clock)
    with CallRecords.open(tmp_path, *OWNER) as records:
        records.save(CallRecord(id="ended", fingerprint="", cost=10**30, closed_at=100))
        records.save(CallRecord(id="running", fingerprint="", cost=9, closed_at=None))
        records.save(CallRecord(id="running", fingerprint="", cost=5, closed_at=None))
        assert records.spent() == 10**30 + 5
    with CallRecords.open(tmp_path, *OWNER) as records:
        assert (records.spent(), records.get("ended").cost) == (10**30 + 5, 10**30)
        clock.time = lambda: 100 + PERIOD_SECS
        assert (records.get("ended"), records.spent()) == (None, 5)


def test_a_damaged_record_is_set_aside_and_its_cost_still_counts(tmp_path, caplog):
    with CallRecords.open(tmp_path, *OWNER) as records:
        for name in ("damaged", "whole"):
            records.save(CallRecord(id=name, fingerprint="", cost=5, closed_at=None))
    with closing(sqlite3.connect(tmp_path / "calls.sqlite")) as database, database:
        database.execute("UPDATE calls SET record = CAST(x'7bff' AS TEXT) WHERE id = 'damaged'")
    for _ in range(2):
        with CallRecords.open(tmp_path, *OWNER) as records:
            assert ([each.id for each in records.under_way()], records.spent()) == (["whole"], 10)
    assert caplog.text.count("call damaged is damaged, and is set aside") == 1
    with (
        CallRecords.open(tmp_path, *OWNER) as records,
        pytest.raises(DamagedRecord, match="paid for"),
    ):
        records.get("damaged")


def test_a_folder_serves_one_gateway_one_owner_and_known_formats(tmp_path):
    def refusal(*owner):
        with pytest.raises(BadRecords) as refused, CallRecords.open(tmp_path, *owner):
            pass
        return str(refused.value)

    with CallRecords.open(tmp_path, *OWNER):
        assert "Another gateway" in refusal(*OWNER)
    for other in [(2, *OWNER[1:]), (1, "0xother", "0xwallet"), (1, "0xregistry", "0xother")]:
        assert "belongs to wallet 0xwallet and registry 0xregistry on chain 1" in refusal(*other)
    with closing(sqlite3.connect(tmp_path / "calls.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    assert "Upgrade piecework" in refusal(*OWNER)
    (tmp_path / "calls.sqlite").write_bytes(b"damaged" * 100)
    assert "cannot be used" in refusal(*OWNER)


def test_the_token_is_the_environments_or_is_made_once_for_its_owners_eyes(tmp_path, monkeypatch):
    token, path = find_token(tmp_path, None)
    assert find_token(tmp_path, None) == (token, path)
    assert find_token(tmp_path / "other", None)[0] != token
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    path.write_text("\n")
    with pytest.raises(InvalidInput, match="must hold one word"):
        find_token(tmp_path, None)
    monkeypatch.setenv("PIECEWORK_GATEWAY_TOKEN", "mine\n")
    assert find_token(tmp_path, GatewaySettings.from_environment().gateway_token) == ("mine", None)


def test_a_request_is_known_by_its_bytes_and_endpoint_under_the_wallets_secret():
    requests = [(b"k", "/a", b"x"), (b"j", "/a", b"x"), (b"k", "/b", b"x"), (b"k", "/a", b"y")]
    assert len({attempt_of(*request, {}).fingerprint for request in requests * 2}) == 4


def test_a_retry_prefers_an_orphan_then_the_latest_and_never_shares_a_count():
    def call(name, seen_at, **fields):
        return CallRecord(id=name, fingerprint="f", seen_at=seen_at, **{"job_id": "0x"} | fields)

    def chosen(retries, *alike):
        record = call_retried(Attempt("f", retries, None), alike, attended={"attended"}, now=10)
        return record and record.id

    orphan, attended = call("orphan", 1), call("attended", 3)
    answered, refused = call("answered", 2, answered=True), call("refused", 4, job_id=None)
    assert chosen(1, answered, orphan, attended, refused) == "orphan"
    assert chosen(1, answered, attended) == "attended"
    assert chosen(1, answered, refused) == "refused"
    assert chosen(1, attended, call("invited", 1, job_id=None, due_back=11)) == "invited"
    assert chosen(1, attended, call("gave up", 1, job_id=None, due_back=10)) == "attended"
    assert chosen(2, orphan, call("retried", 0, retries=1)) == "retried"
    assert chosen(1, call("retried", 0, retries=1), call("key:1", 0)) is None
    assert chosen(0, orphan) is None


def test_a_first_attempt_takes_over_only_a_recent_order_whose_answer_nobody_has_or_awaits():
    def is_taken(**fields):
        usual = {"id": "left", "fingerprint": "f", "job_id": "0x", "ordered_at": 1}
        return bool(call_abandoned([CallRecord(**usual | fields)], {"awaited"}, RETRY_WINDOW_SECS))

    assert is_taken()
    others = [{"answered": True}, {"id": "awaited"}, {"id": "key:1"}, {"job_id": None}]
    assert [fields for fields in [*others, {"ordered_at": 0}] if is_taken(**fields)] == []


async def test_the_command_shows_its_url_and_token_and_stops_on_sigterm(node):
    process = await asyncio.create_subprocess_exec(
        *(BIN / "piecework", "gateway", "--port", "0", "--max-total-cost", "2.5"),
        stderr=asyncio.subprocess.PIPE,
        env=environment(PIECEWORK_DEPLOYMENT=node.deployment_file),
    )
    try:
        shown = (await process.stderr.readuntil(b"Ready.\n")).decode()
        url, token = (line.split()[2] for line in shown.splitlines()[:2])
        listed = await node.http.get(f"{url}/models", headers={"authorization": f"Bearer {token}"})
    finally:
        process.terminate()
        rest = (await process.communicate())[1]
    assert url.startswith("http://127.0.0.1:")
    assert "2.5 in any 24 hours, of which 0 is spent" in shown
    assert listed.json()["data"][0]["id"] == "chat"
    assert (process.returncode, rest) == (0, b"")
