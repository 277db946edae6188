from pathlib import Path

import pytest

from piecework.protocol.errors import PieceworkError
from piecework.runtime.state import Stored


class Note(Stored):
    text: str


class LaterNote(Note):
    format: int = 2


def parse(kind, text):
    return kind.parse(text, Path("note.json"), PieceworkError)


def test_a_document_is_read_by_its_own_format_and_rejected_by_an_older_one():
    saved = LaterNote(text="a").model_dump_json()
    assert parse(LaterNote, saved) == LaterNote(text="a")
    with pytest.raises(PieceworkError, match=r"note\.json has format 2, .* than the 1 "):
        parse(Note, saved)


@pytest.mark.parametrize(
    "text",
    [b"\xff\x00", "{", "[]", '{"text": "a"}', '{"format": 0, "text": "a"}', '{"format": 1}'],
)
def test_a_document_without_its_format_or_its_fields_counts_as_damaged(text):
    assert parse(Note, text) is None
