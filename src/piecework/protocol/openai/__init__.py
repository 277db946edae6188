"""OpenAI's requests as jobs, and jobs' results as OpenAI's answers."""

from piecework.protocol.openai.answers import answer_of
from piecework.protocol.openai.calls import (
    CHAT,
    EMBEDDINGS,
    ENDPOINTS,
    RESPONSES,
    Call,
    call_of,
    endpoint_of,
)
from piecework.protocol.openai.errors import BadRequest, WrongShape

__all__ = [
    "CHAT",
    "EMBEDDINGS",
    "ENDPOINTS",
    "RESPONSES",
    "BadRequest",
    "Call",
    "WrongShape",
    "answer_of",
    "call_of",
    "endpoint_of",
]
