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
from piecework.protocol.openai.streams import encoder_for, replay_as_stream

__all__ = [
    "CHAT",
    "EMBEDDINGS",
    "ENDPOINTS",
    "RESPONSES",
    "BadRequest",
    "OpenAiRequest",
    "WrongShape",
    "build_response",
    "encoder_for",
    "endpoint_of",
    "parse_request",
    "replay_as_stream",
]
