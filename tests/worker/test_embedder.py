import asyncio
import base64
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from piecework.worker import ModelUnavailable, Refusal, Request, fetch_model, split_text
from piecework.worker.backends.embedder import Embedder
from piecework.worker.backends.minilm import REVISION, Tokenizer
from tests.worker.servers import Answer, ModelServer


@pytest.fixture
async def embed(model_files):
    embedder = Embedder()
    await embedder.open()

    async def embed(texts, **parameters):
        request = Request("0x", "0x", {"input": texts, **parameters}, 1, 0)
        return (await embedder.run(request)).body

    yield embed
    await embedder.close()


def vectors(body):
    return np.array([item["embedding"] for item in body["data"]], dtype=np.float32)


async def test_texts_that_mean_the_same_are_closer_than_texts_that_share_words(embed):
    body = await embed(
        ["The cat sat on the mat.", "A kitten rests on a rug.", "The tax is on the bill."]
    )
    cat, kitten, tax = vectors(body)
    assert cat @ kitten > 0.5 > cat @ tax
    assert np.allclose(np.linalg.norm(vectors(body), axis=1), 1, atol=1e-5)
    assert [item["index"] for item in body["data"]] == [0, 1, 2]


async def test_usage_counts_tokens_without_padding(embed):
    assert (await embed("hello world"))["usage"] == {"prompt_tokens": 4, "total_tokens": 4}


async def test_a_vector_does_not_depend_on_its_neighbours(embed):
    alone = vectors(await embed("A short text."))[0]
    among, _ = await asyncio.gather(embed(["long " * 200, "A short text.", "?"]), embed("Other."))
    assert np.array_equal(vectors(among)[1], alone)


async def test_base64_and_floats_are_the_same_vector(embed):
    packed = (await embed("Same.", encoding_format="base64"))["data"][0]["embedding"]
    unpacked = np.frombuffer(base64.b64decode(packed), "<f4")
    assert np.array_equal(unpacked, vectors(await embed("Same."))[0])


async def test_the_last_token_that_fits_is_read(embed):
    body = await embed(["word " * 509 + "cat", "word " * 509 + "tax"])
    assert body["usage"]["prompt_tokens"] == 2 * 512
    assert not np.array_equal(*vectors(body))


async def test_one_token_more_is_rejected_with_the_item_its_size_and_the_limit(embed):
    with pytest.raises(Refusal, match="input_too_long") as refused:
        await embed(["fits", "word " * 511])
    assert refused.value.detail.startswith("input[1] has 513 tokens")
    assert "at most 512" in refused.value.detail


@pytest.mark.parametrize("texts", [["a"] * 2049, ["word " * 500] * 600], ids=["texts", "tokens"])
async def test_a_job_past_the_limits_is_rejected_before_any_work(embed, texts):
    with pytest.raises(Refusal, match="input_too_long") as refused:
        await embed(texts)
    assert "several jobs" in refused.value.detail


@pytest.mark.parametrize(
    ("texts", "parameters", "named"),
    [
        (None, {}, "input"),
        ([], {}, "input"),
        ([[1, 2]], {}, "input"),
        (["a", 1], {}, "input"),
        ("a", {"encoding_format": ["hex"]}, "encoding_format"),
        ("a", {"dimensions": 100}, "dimensions"),
    ],
)
async def test_a_request_that_cannot_be_honoured_names_its_field(embed, texts, parameters, named):
    with pytest.raises(Refusal, match="invalid_input") as refused:
        await embed(texts, **parameters)
    assert f"`{named}`" in refused.value.detail


async def test_odd_texts_get_finite_vectors(embed):
    assert np.isfinite(vectors(await embed(["", "\0", "🙂" * 50, "[SEP] [PAD]", "\u202e"]))).all()


@pytest.fixture(scope="module")
def tokenizer(model_files):
    return Tokenizer(model_files.vocabulary)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.sampled_from(["word", " ", ". ", "\n\n", "漢字", "!", "한국어"]) | st.text(), max_size=80
    )
)
def test_pieces_fit_and_lose_nothing(tokenizer, parts):
    pieces = split_text("".join(parts), 12)
    assert "".join(pieces) == "".join(parts)
    assert all(tokenizer.count(piece) <= 12 for piece in pieces)


def test_a_text_is_split_between_sentences_and_only_if_it_must_be(model_files):
    assert split_text("word " * 254) == ["word " * 254]
    assert len(split_text("word " * 255)) == 2
    assert all(p.endswith("ends here. ") for p in split_text("This sentence ends here. " * 300))


async def test_a_named_folder_is_used_and_its_faults_are_named(model_files, tmp_path, monkeypatch):
    monkeypatch.setenv("PIECEWORK_MODEL_DIR", str(tmp_path))
    with pytest.raises(ModelUnavailable, match=r"no onnx/model_quantized\.onnx in"):
        fetch_model()

    shutil.copy(model_files.vocabulary, tmp_path)
    (tmp_path / "model_quantized.onnx").write_bytes(b"half a download")
    with pytest.raises(ModelUnavailable, match=r"model_quantized\.onnx is damaged"):
        await Embedder().open()

    shutil.copy(model_files.weights, tmp_path)
    assert fetch_model().weights == tmp_path / "model_quantized.onnx"
    await Embedder().open()


async def test_files_that_work_but_are_not_the_pinned_ones_are_rejected(model_files, tmp_path):
    shutil.copy(model_files.weights, tmp_path)
    other = model_files.vocabulary.read_bytes().replace(b'"lowercase": true', b'"lowercase": false')
    (tmp_path / "tokenizer.json").write_bytes(other)
    with pytest.raises(ModelUnavailable, match=r"tokenizer\.json is damaged, or of another model"):
        await Embedder(tmp_path).open()


async def fetch_through(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    command = [sys.executable, "-c", "import piecework.worker as w; w.fetch_model()"]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


async def test_a_cached_model_costs_no_request(model_files, monkeypatch):
    async with ModelServer() as hub:
        assert (await fetch_through(hub, monkeypatch)).returncode == 0
    assert hub.received == []


async def test_a_model_that_cannot_be_downloaded_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    async with ModelServer() as hub:
        hub.script = [Answer(b"", 403)] * 10
        last_line = (await fetch_through(hub, monkeypatch)).stderr.splitlines()[-1]
    assert "ModelUnavailable" in last_line
    assert "PIECEWORK_MODEL_DIR" in last_line


@pytest.mark.parametrize("is_same", [True, False])
async def test_another_revision_in_the_cache_serves_only_if_its_files_are_the_pinned_ones(
    model_files, tmp_path, monkeypatch, is_same
):
    repository, commit = tmp_path / "models--Xenova--all-MiniLM-L6-v2", "a" * 40
    snapshot = repository / "snapshots" / commit
    for folder in (repository / "refs", snapshot / "onnx"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    shutil.copy(model_files.weights, snapshot / "onnx")
    vocabulary = model_files.vocabulary.read_bytes() if is_same else b"{}"
    (snapshot / "tokenizer.json").write_bytes(vocabulary)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    async with ModelServer() as hub:
        hub.script = [Answer(b"", 403)] * 10
        assert ((await fetch_through(hub, monkeypatch)).returncode == 0) is is_same
    asked = {each.target.partition("/resolve/")[2] for each in hub.received} - {""}
    assert asked == (set() if is_same else {f"{REVISION}/tokenizer.json"})
