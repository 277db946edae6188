"""The typed client of a node's HTTP API, shared by the SDK and the worker."""

from piecework.nodeapi.client import NodeClient
from piecework.nodeapi.errors import (
    BadAnswer,
    NodeBehind,
    NodeError,
    NodeUnreachable,
    NotFound,
    OpRejected,
    OutcomeUnknown,
    Requote,
    ResponseTooLarge,
    is_busy,
    is_transient,
    pause_asked_by,
)
from piecework.nodeapi.retries import waiting_for_index

__all__ = [
    "BadAnswer",
    "NodeBehind",
    "NodeClient",
    "NodeError",
    "NodeUnreachable",
    "NotFound",
    "OpRejected",
    "OutcomeUnknown",
    "Requote",
    "ResponseTooLarge",
    "is_busy",
    "is_transient",
    "pause_asked_by",
    "waiting_for_index",
]
