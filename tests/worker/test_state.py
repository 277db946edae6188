import json

import pytest

from piecework.worker.state import BadState, SavedJob, StateFolder

REGISTRY, JOB = "0x" + "11" * 20, "0x" + "22" * 32


def test_a_folder_serves_one_worker_at_a_time(tmp_path):
    first = StateFolder(tmp_path, 1, REGISTRY)
    first.save(JOB, SavedJob(result=b'{"enc":1}', completion_tok=3))
    with pytest.raises(BadState, match="Another worker"):
        StateFolder(tmp_path, 1, REGISTRY)
    first.close()

    second = StateFolder(tmp_path, 1, REGISTRY)
    assert second.job_ids() == [JOB]
    assert second.load(JOB) == SavedJob(result=b'{"enc":1}', completion_tok=3)


@pytest.mark.parametrize("other", [(2, REGISTRY), (1, "0x" + "33" * 20)])
def test_state_is_never_used_against_another_chain_or_registry(tmp_path, other):
    StateFolder(tmp_path, 1, REGISTRY).close()
    with pytest.raises(BadState, match=f"belongs to registry {REGISTRY} on chain 1"):
        StateFolder(tmp_path, *other)
    StateFolder(tmp_path, 1, REGISTRY).close()


@pytest.mark.parametrize(("text", "reason"), [('{"version": 2}', "Upgrade"), ("{", "damaged")])
def test_a_header_that_cannot_be_read_is_refused_and_left_alone(tmp_path, text, reason):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(BadState, match=reason):
        StateFolder(tmp_path, 1, REGISTRY)
    assert (tmp_path / "state.json").read_text() == text


def test_a_damaged_result_counts_as_none_and_a_newer_one_is_refused(tmp_path):
    state = StateFolder(tmp_path, 1, REGISTRY)
    record = tmp_path / "jobs" / f"{JOB}.json"
    record.write_bytes(b"\xff\x00")
    assert state.load(JOB).result is None
    record.write_text(json.dumps({"version": 2}))
    with pytest.raises(BadState, match="Upgrade"):
        state.load(JOB)
