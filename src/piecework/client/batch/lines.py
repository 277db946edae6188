"""Reading OpenAI's batch JSONL, one line at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from pydantic_core import from_json

from piecework.client.batch.reports import Problem
from piecework.protocol.errors import InvalidInput
from piecework.protocol.openai import ENDPOINTS, BadRequest, Call, call_of
from piecework.protocol.payloads import units_in_of

MAX_LINES = 50_000
MAX_LINE_CHARS = 16 * 2**20
MAX_CUSTOM_ID = 1_024


@dataclass(frozen=True)
class Request:
    custom_id: str
    call: Call
    units_in: int

    @property
    def identity(self) -> bytes:
        """The same wherever the line stands in the file, and however its JSON is laid out."""
        return json.dumps(
            [self.custom_id, self.call.endpoint, self.call.body], sort_keys=True
        ).encode()


@dataclass(frozen=True)
class BadLine:
    problem: Problem
    custom_id: str | None = field(default=None, repr=False)


def read_lines(path: Path) -> Iterator[tuple[int, str, Request | BadLine]]:
    """Each line that is not blank: its number, its text, and what it asks for."""
    count = 0
    with _open(path) as file:
        for number, text in enumerate(iter(lambda: _next_line(file), ""), 1):
            if number == 1 and "\0" in text:
                raise InvalidInput(f"{path} is a binary file, or UTF-16. Save it as UTF-8 JSONL.")
            if _is_cut(text):
                message = f"It is longer than {MAX_LINE_CHARS:,} characters. Split its input."
                text, parsed = "", BadLine(Problem("line_too_large", message))
            # Files that were joined end to end have a byte order mark in the middle too.
            elif not (text := text.removeprefix("\ufeff").strip()):
                continue
            else:
                parsed = None
            if (count := count + 1) > MAX_LINES:
                raise InvalidInput(f"{path} has more than {MAX_LINES:,} lines. Split it in parts.")
            yield number, text, parsed or parse_line(text)
    if count == 0:
        raise InvalidInput(f"{path} is empty. Give a file with one JSON request on each line.")


def parse_line(text: str) -> Request | BadLine:
    try:
        fields = from_json(text.encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        return BadLine(Problem("invalid_json", "It is not UTF-8 text. Save the file as UTF-8."))
    except ValueError as error:
        fault = str(error).replace("line 1 ", "")
        message = f"It is not JSON: {fault}. Each line holds one whole request."
        return BadLine(Problem("invalid_json", message))
    if not isinstance(fields, dict):
        return BadLine(
            Problem("invalid_json", "It is not an object. Put one request on each line.")
        )

    custom_id = fields.get("custom_id")
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_CUSTOM_ID):
        message = f"`custom_id` must be a text of 1 to {MAX_CUSTOM_ID:,} characters, in quotes."
        return BadLine(Problem("invalid_custom_id", message))
    if str(fields.get("method")).upper() != "POST":
        return BadLine(Problem("invalid_method", '`method` must be "POST".'), custom_id)
    if fields.get("url") not in ENDPOINTS:
        message = f"`url` must be one of {', '.join(ENDPOINTS)}."
        return BadLine(Problem("invalid_url", message), custom_id)
    try:
        call = call_of(fields["url"], fields.get("body"))
        if call.stream:
            raise BadRequest("stream", "has no use in a batch. Leave it out.")
        return Request(custom_id, call, units_in_of(call.input))
    except InvalidInput as error:
        return BadLine(Problem("invalid_request", str(error)), custom_id)


def _open(path: Path) -> TextIO:
    try:
        # A byte that is not UTF-8 must spoil its own line and no other.
        return path.open(encoding="utf-8-sig", errors="surrogateescape")
    except FileNotFoundError:
        raise InvalidInput(f"There is no file {path}. Check the name and the folder.") from None
    except IsADirectoryError:
        raise InvalidInput(f"{path} is a folder. Name a JSONL file.") from None


def _next_line(file: TextIO) -> str:
    """The start of a line that is too long. Its rest is passed over, and never held."""
    text = piece = file.readline(MAX_LINE_CHARS + 1)
    while _is_cut(piece):
        piece = file.readline(MAX_LINE_CHARS + 1)
    return text


def _is_cut(text: str) -> bool:
    return len(text) > MAX_LINE_CHARS and not text.endswith("\n")
