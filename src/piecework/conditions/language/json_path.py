"""The parser of paths to outside values in JSON responses."""

import re

from piecework.conditions.source.document import quote
from piecework.protocol.errors import InvalidInput

_STEP = re.compile(r"""\.([^.\[\]\s*"']+)|\[([0-9]{1,9})\]|\["([^"]*)"\]|\['([^']*)'\]""")
_QUOTED = re.compile(r"""\["[^"]*"\]|\['[^']*'\]""")


def parse_path(text: str) -> tuple[str | int, ...]:
    """Return the steps of `data.prices[0].usd`, `$.data["a.b"]` or `$`.

    A step after a dot is always text. On a list, one that is all digits is an index.
    """
    rest = text[1:] if re.match(r"\$($|[.\[])", text) else text if text[:1] == "[" else f".{text}"
    if _STEP.sub("", rest):
        raise InvalidInput(f"{quote(text)} is not a path, like data.prices[0].usd.")
    return tuple(
        int(step[2]) if step[2] else step[step.lastindex or 0] for step in _STEP.finditer(rest)
    )


def normalize_path(text: str) -> str:
    """Return a job file's path as it is stored. Chainlink's `RAW,ETH,USD` becomes `RAW.ETH.USD`."""
    if text.startswith("/"):
        raise InvalidInput(
            f"{quote(text)} looks like a JSON Pointer. Write it with dots, like data.prices[0].usd."
            ' A key that starts with / is written ["/key"].'
        )
    if "," in _QUOTED.sub("", text):
        text = _from_commas(text)
    parse_path(text)
    return text


def _from_commas(text: str) -> str:
    if re.search(r"""[.\[\]"]|^\$""", text):
        raise InvalidInput(
            f"{quote(text)} can be read in two ways. Separate its keys with commas or with dots, "
            'not both. A key that holds either is quoted, like quote["05. price"].'
        )
    keys = [key.strip() for key in text.split(",")]
    if not all(keys) or "*" in keys:
        raise InvalidInput(f"{quote(text)} is not a path, like data,prices,0,usd.")
    if any(re.fullmatch("-[0-9]+", key) for key in keys):
        raise InvalidInput("A path cannot count from the end of a list. Count from 0.")
    steps = (f".{key}" if _STEP.fullmatch(f".{key}") else f'["{key}"]' for key in keys)
    return "".join(steps).removeprefix(".")
