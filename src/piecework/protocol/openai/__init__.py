"""Translation of OpenAI's requests to jobs, and of jobs' results to OpenAI's responses."""

from piecework.protocol.openai.errors import BadRequest, WrongShape
from piecework.protocol.openai.requests import (
    CHAT,
    EMBEDDINGS,
    ENDPOINTS,
    RESPONSES,
    OpenAiRequest,
    endpoint_of,
    parse_request,
)
from piecework.protocol.openai.results import build_response

__all__ = [
    "CHAT",
    "EMBEDDINGS",
    "ENDPOINTS",
    "RESPONSES",
    "BadRequest",
    "OpenAiRequest",
    "WrongShape",
    "build_response",
    "endpoint_of",
    "parse_request",
]
