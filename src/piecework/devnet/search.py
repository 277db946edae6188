"""The demo: search a text by meaning, with its passages embedded in an escrowed job."""

import math
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

from piecework.client.asynchronous import AsyncClient
from piecework.client.errors import ResultRejected
from piecework.client.orders import Draft
from piecework.client.results import Embeddings
from piecework.protocol.errors import InvalidInput
from piecework.protocol.wire.jobs import Receipt
from piecework.worker import EMBEDDER_NAME, split_text

MAX_FILE_BYTES = 4 * 2**20
MAX_PASSAGES = 20_000
SAMPLE_QUERY = "What happens to my money if the provider disappears?"

# A text that is longer still takes several jobs, so that each ends within the worker's timeout.
_MAX_JOB_BYTES = 2**20


@dataclass(frozen=True)
class Passage:
    """As much of a paragraph as the model reads at once."""

    paragraph: str
    text: str


@dataclass(frozen=True)
class Match:
    passage: Passage
    score: float
    """The cosine similarity to the query."""


@dataclass(frozen=True)
class EmbeddedTexts:
    vectors: list[list[float]]
    receipts: list[Receipt]
    seconds: float
    """From signing the order to reading the result."""


def sample_text() -> str:
    return files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


def passages_of(text: str) -> list[Passage]:
    """Split a text at blank lines, and to the model's length. Repeated paragraphs are dropped."""
    paragraphs = dict.fromkeys(filter(None, map(str.strip, re.split(r"\n\s*\n", text))))
    _require_at_most(len(paragraphs))
    passages = [
        Passage(paragraph, piece.strip())
        for paragraph in paragraphs
        for piece in split_text(paragraph)
        if piece.strip()
    ]
    _require_at_most(len(passages))
    return passages


async def embed_texts(
    client: AsyncClient,
    texts: list[str],
    before_first: Callable[[Draft], Awaitable[None]] | None = None,
) -> EmbeddedTexts:
    """Embed the texts in an escrowed job. `before_first` gets its draft before it is posted."""
    vectors: list[list[float]] = []
    receipts, seconds = list[Receipt](), 0.0
    for group in _in_jobs(texts):
        request = {"input": group, "encoding_format": "base64"}
        draft = await client.prepare(EMBEDDER_NAME, request)
        if before_first is not None and not receipts:
            await before_first(draft)
        started = time.perf_counter()
        await client.post(draft)
        embedded = await client.result(draft.job_id)
        seconds += time.perf_counter() - started
        if not isinstance(embedded, Embeddings) or len(embedded.vectors) != len(group):
            message = f"Job {draft.job_id} did not give a vector for each text."
            raise ResultRejected(draft.job_id, message)
        vectors += embedded.vectors
        receipts.append(await client.receipt(draft.job_id))
    return EmbeddedTexts(vectors, receipts, seconds)


def rank(
    passages: Sequence[Passage], vectors: Sequence[Sequence[float]], query: Sequence[float]
) -> list[Match]:
    """Return each paragraph's best passage, best first."""
    best: dict[str, Match] = {}
    matches = map(Match, passages, (_cosine(vector, query) for vector in vectors))
    for match in sorted(matches, key=lambda match: -match.score):
        best.setdefault(match.passage.paragraph, match)
    return list(best.values())


def _in_jobs(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for at, text in enumerate(texts):
        size += (length := len(text.encode()))
        if size > _MAX_JOB_BYTES:
            yield texts[start:at]
            start, size = at, length
    yield texts[start:]


def _cosine(a: Sequence[float], b: Sequence[float]) -> float:
    lengths = math.hypot(*a) * math.hypot(*b)
    return sum(x * y for x, y in zip(a, b, strict=False)) / lengths if lengths else 0.0


def _require_at_most(passages: int) -> None:
    if passages > MAX_PASSAGES:
        raise InvalidInput(
            f"The text has more than {MAX_PASSAGES:,} paragraphs. Give the demo a part of it."
        )
