from types import SimpleNamespace

import pytest

from piecework.client.results import result_of
from tests.cli.invoke import Cli
from tests.client.answers import chat_body

CHAT = chat_body("Hello.")
VECTORS = {"object": "list", "data": [{"embedding": [1.0]}], "usage": {"prompt_tokens": 5}}


def counting(tokens):
    return CHAT | {"usage": {"completion_tokens": tokens}}


@pytest.mark.parametrize(
    ("body", "settled", "disagrees"),
    [
        (counting(7), 7, False),
        (counting(7), 8, True),
        (counting(7), 6, True),
        (counting(51), 50, False),  # held to the order's ceiling
        (counting(49), 50, True),
        (counting("7"), 7, True),
        (CHAT, 0, False),
        (CHAT, 1, True),
        (VECTORS, 0, False),
        (VECTORS, 5, True),
        ({"output": [], "usage": {"output_tokens": 7}}, 8, True),
        ({"images": [], "units": 7}, 7, False),
        ({"anything": "else"}, 7, False),
    ],
)
def test_the_settled_count_is_held_against_the_results_own(body, settled, disagrees):
    job = SimpleNamespace(job_id="0x", provider_id=1, units_out=50, completion_tok=settled)
    assert (result_of(job, body, None).miscount is not None) == disagrees


async def test_the_command_warns_of_a_miscount_and_still_gives_the_result(
    node, provider, tmp_path, monkeypatch, capsys
):
    cli = Cli(node.deployment, tmp_path, monkeypatch, capsys)
    (prompt := tmp_path / "prompt.txt").write_text("Hi")
    async with provider.serving(lambda task: (counting(7), 900)):
        job = await cli.json("compute", "submit", prompt, "--model", "chat")
    outcome = await cli("compute", "result", job["id"])
    assert "for 900 output tokens, and its result counts 7" in job["miscount"]
    assert (outcome.status, outcome.out) == (0, "Hello.\n")
    assert f"warning: {job['miscount']}" in outcome.err
