"""The demo: search a text by meaning, with every embedding bought as a compute job."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files

from piecework.client.asynchronous import AsyncClient
from piecework.client.errors import ResultRejected
from piecework.client.orders import Draft
from piecework.client.results import Embeddings
from piecework.protocol.errors import InvalidInput, first_error
from piecework.protocol.wire.jobs import Receipt
from piecework.worker import EMBEDDER_NAME, split_text

MAX_FILE_BYTES = 4 * 2**20
MAX_PASSAGES = 20_000
SAMPLE_QUERY = "What happens to my money if the provider disappears?"

# A short text gets a job for each paragraph. A longer one shares jobs, as each has a flat fee.
_JOBS_AT_ONCE = 12
_MOST_PASSAGES_IN_A_JOB = 128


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
class SearchResults:
    matches: list[Match]
    """Each paragraph's best passage, best first."""
    receipts: list[Receipt]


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


async def search(
    client: AsyncClient,
    passages: Sequence[Passage],
    query: str,
    advance: Callable[[int], None],
    before_first: Callable[[Draft], Awaitable[None]] | None = None,
) -> SearchResults:
    """Rank the passages. `before_first` gets the first passages' draft before it is posted."""
    # The query goes first and alone: if it is rejected, nothing else has been paid for.
    query_result = await client.embed(query, EMBEDDER_NAME)
    at_once = asyncio.Semaphore(_JOBS_AT_ONCE)

    async def draft_of(group: Sequence[Passage]) -> Draft:
        return await client.prepare(EMBEDDER_NAME, [passage.text for passage in group])

    async def score(group: Sequence[Passage], draft: Draft | None) -> tuple[list[Match], Receipt]:
        async with at_once:
            submitted = await client.post(draft or await draft_of(group))
            embedded = await client.result(submitted.job_id)
        if not isinstance(embedded, Embeddings) or len(embedded.vectors) != len(group):
            message = f"Job {embedded.job_id} did not give a vector for each passage."
            raise ResultRejected(embedded.job_id, message)
        advance(len(group))
        scores = (_cosine(vector, query_result.vectors[0]) for vector in embedded.vectors)
        return list(map(Match, group, scores)), await client.receipt(embedded.job_id)

    size = min(math.ceil(len(passages) / _JOBS_AT_ONCE), _MOST_PASSAGES_IN_A_JOB)
    first = await draft_of(passages[:size])
    if before_first is not None:
        await before_first(first)
    try:
        async with asyncio.TaskGroup() as tasks:
            scoring = [
                tasks.create_task(score(passages[at : at + size], None if at else first))
                for at in range(0, len(passages), size)
            ]
    except ExceptionGroup as failures:
        raise first_error(failures) from None

    best: dict[str, Match] = {}
    matches = (match for task in scoring for match in task.result()[0])
    for match in sorted(matches, key=lambda match: -match.score):
        best.setdefault(match.passage.paragraph, match)
    receipts = [await client.receipt(query_result.job_id), *(task.result()[1] for task in scoring)]
    return SearchResults(list(best.values()), receipts)


def _cosine(a: Sequence[float], b: Sequence[float]) -> float:
    lengths = math.hypot(*a) * math.hypot(*b)
    return sum(x * y for x, y in zip(a, b, strict=False)) / lengths if lengths else 0.0


def _require_at_most(passages: int) -> None:
    if passages > MAX_PASSAGES:
        raise InvalidInput(
            f"The text has more than {MAX_PASSAGES:,} paragraphs. Give the demo a part of it."
        )
