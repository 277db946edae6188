"""`piecework demo`, with the real chain, node, worker and model."""

from types import SimpleNamespace as Fields

import pytest

from piecework import Client
from piecework.cli.demo import _print_comparison
from piecework.client import spending_limit
from piecework.devnet.search import MAX_PASSAGES, passages_of
from piecework.protocol.errors import InvalidInput
from tests.support.commands import BIN, ROOT, complaint, dev, report, require_model, run

NOTES = [
    "Tomatoes need six hours of sun, and water at the roots.",
    "The tax return is due at the end of January.",
    "Our dog is afraid of thunder and hides under the bed.",
]


@pytest.fixture(autouse=True)
def _model():
    require_model()


def test_with_no_arguments_it_searches_the_sample_and_prints_a_receipt(tmp_path):
    done = run(BIN / "piecework", "demo", TMPDIR=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "vanishes" in done.stdout.split("\n\n")[1]
    assert done.stdout.count("posted → claimed → settled") == 1
    assert "treasury  0.03" in done.stdout
    assert "question, by channel" in done.stdout
    assert "The channel is closed" in done.stdout
    assert "pending → executed" in done.stdout
    assert "0.01 to the keeper" in done.stdout
    assert list(tmp_path.glob("piecework*")) == []


def test_on_a_named_deployment_the_receipt_is_what_the_wallet_paid(tmp_path):
    filler = "The committee met and the minutes were approved. " * 150
    buried = filler + "A sourdough starter must be fed flour and water every day."
    (tmp_path / "notes.txt").write_text("\n\n".join([*NOTES, buried]))
    with dev(tmp_path / "dev"), Client(tmp_path / "dev") as client:
        before = client.balances().wallet
        search = ("demo", tmp_path / "notes.txt", "--query", "feeding a sourdough starter")
        found = report(*search, PIECEWORK_DEPLOYMENT=tmp_path / "dev")
        spent = before - client.balances().wallet

    scores = [match["score"] for match in found["matches"]]
    assert scores == sorted(scores, reverse=True)
    assert found["matches"][0]["text"] == buried
    automation, (job,), channel = found["automation"], found["jobs"], found["channel"]
    assert (job["state"], channel["state"], channel["remaining"]) == ("settled", "closed", 0)
    assert len(channel["transactions"]) == 2
    assert (automation["status"], automation["job"]) == ("executed", job["id"])
    # On a slow machine the demo may not have waited for the keeper.
    rewards = [run["reward"] for run in automation["history"] if run["keeper"] != client.address]
    for_the_tip = automation["fee"] + automation["payment"]["amount"] + sum(rewards)
    calls = sum(call["cost"] for call in channel["calls"])
    assert job["charge"] + job["fee"] + job["gas_fee"] + calls + for_the_tip == spent


def test_make_passes_the_file_and_the_query_on_as_text(tmp_path):
    file = tmp_path / "my $notes's.txt"
    file.write_bytes("\r\n \r\n".join(NOTES).encode("utf-8-sig"))
    query = """-a "pet's" fear, $(shell touch made) `touch made` $HOME"""
    make = (
        "make",
        "--no-print-directory",
        "-f",
        ROOT / "Makefile",
        "--old-file=.venv/installed",
        f"BIN={BIN}",
    )
    done = run(*make, "demo", f"FILE={file}", f"QUERY={query}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert f"Closest to: {query}\n" in done.stdout
    assert NOTES[2] in done.stdout.split("\n\n")[1]
    assert not (tmp_path / "made").exists()


def test_a_terminal_that_knows_only_ascii_still_gets_the_receipt():
    done = run(BIN / "piecework", "demo", PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "posted \\u2192 claimed" in done.stdout


def test_bad_input_is_rejected_before_a_chain_starts(tmp_path):
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    for arguments, settings, cause in [
        ([tmp_path / "missing.txt"], {}, "There is no file"),
        ([tmp_path / "photo.png"], {}, "binary file"),
        (["--query", " "], {}, "query is empty"),
        (["--query", "word " * 600], {}, "query is longer"),
        ([], {"PIECEWORK_MODEL_DIR": tmp_path}, "model_quantized.onnx"),
    ]:
        message = complaint("demo", *arguments, **settings)
        assert cause in message
        assert "Starting" not in message


def test_steps_that_share_a_transaction_count_as_one(capsys, monkeypatch):
    monkeypatch.setattr(spending_limit, "cost_of", lambda job: 1)
    steps = [Fields(tx_hash=tx_hash, gas=100) for tx_hash in ("0x01", "0x01", "0x02")]
    job = Fields(receipts=[Fields(job=None, steps=steps)], seconds=1)
    call = Fields(result=Fields(cost=1), seconds=1)
    channel = Fields(first=call, second=call, transactions={}, channel=Fields(state="closing"))
    _print_comparison(job, channel, 6)
    rows = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines() if line)
    assert (rows["transactions"], rows["gas"]) == ("2", "300")


def test_paragraphs_are_parted_by_blank_lines_and_paid_for_once():
    passages = passages_of("\n\none\nline\n \t\n\n\ntwo\n\none\nline")
    assert [passage.text for passage in passages] == ["one\nline", "two"]


def test_a_text_past_the_limit_is_rejected():
    with pytest.raises(InvalidInput, match="more than 20,000 paragraphs"):
        passages_of("\n\n".join(map(str, range(MAX_PASSAGES + 1))))
