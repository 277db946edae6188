import pytest

from piecework.nodeapi import (
    BadAnswer,
    NodeError,
    NodeUnreachable,
    NotFound,
    OpRejected,
    OutcomeUnknown,
    Requote,
)
from piecework.nodeapi.errors import error_of, is_busy, is_transient, pause_asked_by


def envelope(code=None, message="Why."):
    return {"error": {"message": message, "type": "some_type", "param": "field", "code": code}}


@pytest.mark.parametrize(
    ("status", "body", "of_a_read", "of_a_write"),
    [
        (400, envelope(), NodeError, NodeError),
        (404, envelope(), NotFound, NotFound),
        (409, envelope("DuplicateJob"), OpRejected, OpRejected),
        (409, {"ok": False, "reason": "NotOpen"}, OpRejected, OpRejected),
        (409, {"quote": {}}, Requote, Requote),
        (503, envelope(), NodeError, NodeError),
        (500, envelope(), NodeError, OutcomeUnknown),
        (504, envelope(), NodeError, OutcomeUnknown),
        (503, None, NodeUnreachable, OutcomeUnknown),
        (404, None, BadAnswer, BadAnswer),
    ],
)
def test_only_the_nodes_own_rejection_says_that_a_write_did_nothing(
    status, body, of_a_read, of_a_write
):
    assert type(error_of(status, body, retryable=False, write=False)) is of_a_read
    assert type(error_of(status, body, retryable=False, write=True)) is of_a_write


def test_an_error_keeps_the_envelope_and_is_safe_to_print():
    error = error_of(429, envelope("a_code", "\x1b[2J" + "x" * 5000), retryable=True, write=False)
    assert (error.status, error.type, error.code) == (429, "some_type", "a_code")
    assert (error.param, error.retryable) == ("field", True)
    assert str(error).isprintable()
    assert len(str(error)) == 1000


def test_a_proxys_429_is_waited_out_for_as_long_as_it_asks_within_reason():
    errors = [error_of(429, None, retryable=False, write=True, retry_after=s) for s in (1, 5, 1e9)]
    assert all(is_busy(error) and is_transient(error) for error in errors)
    assert [pause_asked_by(error) for error in errors] == [1, 5, 60]
