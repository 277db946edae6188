"""The connection to a node that the client and the worker share."""

from piecework.nodeapi.client import NodeClient
from piecework.nodeapi.errors import (
    BadAnswer,
    NodeBehind,
    NodeError,
    NodeUnreachable,
    NotFound,
    OutcomeUnknown,
    Refused,
    Requote,
    ResponseTooLarge,
    is_busy,
    is_transient,
    pause_asked_by,
)
from piecework.nodeapi.http import backoff, waiting_for_index

__all__ = [
    "BadAnswer",
    "NodeBehind",
    "NodeClient",
    "NodeError",
    "NodeUnreachable",
    "NotFound",
    "OutcomeUnknown",
    "Refused",
    "Requote",
    "ResponseTooLarge",
    "backoff",
    "is_busy",
    "is_transient",
    "pause_asked_by",
    "waiting_for_index",
]
