"""Reading a text file that a user names."""

import codecs
import sys
from pathlib import Path

from piecework.protocol.errors import InvalidInput

STDIN = "-"
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def read_text(path: str | Path, *, max_bytes: int) -> str:
    """Return the UTF-8 text of a file, or of standard input for `-`.

    A byte order mark, the kind of line ending and blank space at the very end make no difference.
    """
    name = "Standard input" if str(path) == STDIN else str(path)
    data = _read_bytes(path, max_bytes + 1)
    if len(data) > max_bytes:
        raise InvalidInput(f"{name} is larger than {max_bytes:,} bytes. Split it into parts.")
    if data.startswith(_WIDE_MARKS):
        raise InvalidInput(f"{name} is UTF-16 or UTF-32 text. Save it as UTF-8.")
    if b"\0" in data:
        raise InvalidInput(f"{name} is a binary file, or UTF-16 text. Give plain text in UTF-8.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{name} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip()
    if not text:
        raise InvalidInput(f"{name} is empty. Give a file with some text in it.")
    return text


def _read_bytes(path: str | Path, most: int) -> bytes:
    if str(path) == STDIN:
        if sys.stdin.isatty():
            raise InvalidInput("Nothing is piped to standard input. Pipe text in, or name a file.")
        return sys.stdin.buffer.read(most)
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(most)
    except FileNotFoundError:
        raise InvalidInput(f"There is no file {path}. Check the name and the folder.") from None
    except IsADirectoryError:
        raise InvalidInput(f"{path} is a folder. Name a text file.") from None
