import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from piecework.worker.state import BadState, SavedJob, StateFolder

REGISTRY, JOB = "0x" + "11" * 20, "0x" + "22" * 32


async def test_a_folder_serves_one_worker_at_a_time(tmp_path):
    first = StateFolder(tmp_path, 1, REGISTRY)
    await first.jobs.save(JOB, SavedJob(result=b'{"enc":1}', completion_tok=3))
    with pytest.raises(BadState, match="Another worker"):
        StateFolder(tmp_path, 1, REGISTRY)
    first.close()

    second = StateFolder(tmp_path, 1, REGISTRY)
    assert second.jobs.job_ids == {JOB}
    assert await second.jobs.load(JOB) == SavedJob(result=b'{"enc":1}', completion_tok=3)
    second.close()


async def test_changes_that_share_a_commit_keep_their_order(tmp_path):
    other = "0x" + "33" * 32
    with closing(StateFolder(tmp_path, 1, REGISTRY)) as state:
        jobs, saved = state.jobs, SavedJob(resumes=1)
        changes = (jobs.save(JOB, saved), jobs.discard(JOB), jobs.discard(other))
        await asyncio.gather(*changes, jobs.save(other, saved))
    with closing(StateFolder(tmp_path, 1, REGISTRY)) as state:
        assert state.jobs.job_ids == {other}


@pytest.mark.parametrize("other", [(2, REGISTRY), (1, "0x" + "33" * 20)])
def test_state_is_never_used_against_another_chain_or_registry(tmp_path, other):
    StateFolder(tmp_path, 1, REGISTRY).close()
    with pytest.raises(BadState, match=f"belongs to registry {REGISTRY} on chain 1"):
        StateFolder(tmp_path, *other)
    StateFolder(tmp_path, 1, REGISTRY).close()


@pytest.mark.parametrize(("text", "reason"), [('{"format": 2}', "Upgrade"), ("{", "damaged")])
def test_a_header_that_cannot_be_read_is_rejected_and_left_alone(tmp_path, text, reason):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(BadState, match=reason):
        StateFolder(tmp_path, 1, REGISTRY)
    assert (tmp_path / "state.json").read_text() == text


async def test_a_damaged_result_counts_as_none_and_a_newer_one_is_rejected(tmp_path):
    def record(text):
        with closing(sqlite3.connect(tmp_path / "jobs.db")) as db, db:
            db.execute("REPLACE INTO jobs VALUES (?, ?)", (JOB, text))

    with closing(StateFolder(tmp_path, 1, REGISTRY)) as state:
        record(b"\xff\x00")
        assert (await state.jobs.load(JOB)).result is None
        record(json.dumps({"format": 2}))
        with pytest.raises(BadState, match="Upgrade"):
            await state.jobs.load(JOB)


def test_a_damaged_database_is_rejected_with_the_fix(tmp_path):
    (tmp_path / "jobs.db").write_text("Not a database.")
    with pytest.raises(BadState, match="delete it"):
        StateFolder(tmp_path, 1, REGISTRY)
    (tmp_path / "jobs.db").unlink()
    StateFolder(tmp_path, 1, REGISTRY).close()
