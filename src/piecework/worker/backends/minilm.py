"""The all-MiniLM-L6-v2 model: its files, its tokenizer and one text's vector.

The heavy libraries are imported where they are used, so that other backends never load them.
"""

import hashlib
import logging
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.worker.settings import WorkerSettings

log = logging.getLogger("piecework.worker")

EMBEDDER_NAME = "all-MiniLM-L6-v2"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WEIGHTS = "onnx/model_quantized.onnx"
VOCABULARY = "tokenizer.json"
# One model name must mean the same files at every provider.
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_SHA256 = {
    WEIGHTS: "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
    VOCABULARY: "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
}
DIMENSIONS = 384
# The model has this many positions. Both counts include the two markers round every text.
MAX_TOKENS = 512
# It was tuned on shorter texts, and its authors embed no more than this at once.
PIECE_TOKENS = 256

_ADVICE = (
    f"set PIECEWORK_MODEL_DIR to a folder with {VOCABULARY} and {WEIGHTS} from {REPOSITORY}, "
    f"revision {REVISION}"
)
# From the best place to cut a text to the worst.
_BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"[.!?]\s|[。\uff01\uff1f\n]", r"\s")]


class ModelUnavailable(PieceworkError):
    """The embedder's files cannot be found, downloaded or read."""


@dataclass(frozen=True)
class ModelFiles:
    weights: Path
    vocabulary: Path


def fetch_model(folder: Path | None = None) -> ModelFiles:
    """Find the model in `folder` or PIECEWORK_MODEL_DIR, else in the Hugging Face cache.

    Only what the cache lacks is downloaded, with a progress bar on standard error.
    """
    if named := folder or WorkerSettings.from_environment().model_dir:
        root = Path(named).expanduser()
        return ModelFiles(_in_folder(root, WEIGHTS), _in_folder(root, VOCABULARY))
    return ModelFiles(_from_hub(WEIGHTS), _from_hub(VOCABULARY))


def split_text(text: str, max_tokens: int = PIECE_TOKENS, folder: Path | None = None) -> list[str]:
    """Cut `text` into pieces of at most `max_tokens`, between sentences where it can.

    Joined together, the pieces are exactly `text`.
    """
    if not 8 <= max_tokens <= MAX_TOKENS:
        raise InvalidInput(f"A piece holds from 8 to {MAX_TOKENS} tokens.")
    tokenizer = _tokenizer_of(fetch_model(folder).vocabulary)

    def split(piece: str) -> list[str]:
        if len(piece) == 1 or tokenizer.count(piece) <= max_tokens:
            return [piece]
        cut = _break_near_middle(piece)
        return split(piece[:cut]) + split(piece[cut:])

    return split(text)


class Tokenizer:
    """The model's tokenizer, without the truncation and padding that its settings ask for."""

    def __init__(self, vocabulary: Path) -> None:
        import tokenizers

        try:
            source = tokenizers.Tokenizer.from_file(vocabulary)
        except Exception as error:  # the library has no error type of its own
            raise _unreadable(vocabulary) from error
        source.truncation = None
        source.padding = None
        self._compiled = source.compile()

    def count(self, text: str) -> int:
        return len(self._compiled.encode(text, encode_special_tokens=True))

    def ids(self, text: str) -> list[int]:
        # "[SEP]" in a text is five characters, and not the marker.
        return self._compiled.encode(text, encode_special_tokens=True).ids


class MiniLM:
    """The loaded model. It is thread-safe, and each call uses one core."""

    def __init__(self, files: ModelFiles) -> None:
        for name, path in ((WEIGHTS, files.weights), (VOCABULARY, files.vocabulary)):
            if not _is_pinned(name, path):
                raise _unreadable(path)

        # Otherwise the official builds report to their maker. It is read once, at import.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        self.tokenizer = _tokenizer_of(files.vocabulary)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(
                files.weights, options, providers=["CPUExecutionProvider"]
            )
            self.embed(self.tokenizer.ids("ready"))
        except Exception as error:  # its errors share no base class
            raise _unreadable(files.weights) from error

    def embed(self, ids: list[int]) -> bytes:
        """Return the unit vector of one text, as little-endian 32-bit floats.

        Texts are never batched: the quantized model scales its activations over the whole
        batch, so a vector would depend on its neighbours.
        """
        import numpy as np

        tokens = np.array([ids], dtype=np.int64)
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }
        mean = self._session.run(["last_hidden_state"], inputs)[0][0].mean(axis=0)
        return bytes((mean / np.linalg.norm(mean)).astype("<f4").tobytes())


_tokenizer_of = cache(Tokenizer)


def _break_near_middle(text: str) -> int:
    middle, quarter = len(text) // 2, len(text) // 4
    for pattern in _BREAKS:
        cuts = [found.end() for found in pattern.finditer(text, quarter, len(text) - quarter - 1)]
        if cuts:
            return min(cuts, key=lambda cut: abs(cut - middle))
    return middle


def _in_folder(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / Path(name).name):
        if path.is_file():
            return path
    raise ModelUnavailable(f"There is no {name} in {folder}. To use the embedder, {_ADVICE}.")


def _is_pinned(name: str, path: Path) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256[name]
    except OSError:
        return False


@cache
def _from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for revision in (REVISION, "main"):
        cached = try_to_load_from_cache(REPOSITORY, name, revision=revision)
        if isinstance(cached, str) and (revision == REVISION or _is_pinned(name, Path(cached))):
            return Path(cached)
    log.info("Downloading %s of %s, once.", name, REPOSITORY)
    try:
        return Path(hf_hub_download(REPOSITORY, name, revision=REVISION))
    except Exception as error:  # its HTTP client's errors come through unwrapped
        raise ModelUnavailable(
            f"The model {EMBEDDER_NAME} could not be downloaded from Hugging Face "
            f"({type(error).__name__}). Check the connection and try again, or {_ADVICE}."
        ) from error


def _unreadable(path: Path) -> ModelUnavailable:
    return ModelUnavailable(
        f"{path} is damaged, or of another model. Delete it and get it again, or {_ADVICE}."
    )
