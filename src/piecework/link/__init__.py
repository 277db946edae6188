"""The connection to a node that the client and the worker share."""

from piecework.link.errors import (
    BadAnswer,
    NodeBehind,
    NodeError,
    NodeUnreachable,
    NotFound,
    OutcomeUnknown,
    Refused,
    Requote,
    TooLarge,
    is_busy,
    is_transient,
    pause_asked_by,
)
from piecework.link.http import backoff, waiting_for_index
from piecework.link.node import NodeLink

__all__ = [
    "BadAnswer",
    "NodeBehind",
    "NodeError",
    "NodeLink",
    "NodeUnreachable",
    "NotFound",
    "OutcomeUnknown",
    "Refused",
    "Requote",
    "TooLarge",
    "backoff",
    "is_busy",
    "is_transient",
    "pause_asked_by",
    "waiting_for_index",
]
