"""The path to an outside value in a JSON answer."""

import re

from piecework.conditions.source.document import quote
from piecework.protocol.errors import InvalidInput

_STEP = re.compile(r"""\.([^.\[\]\s*"']+)|\[([0-9]{1,9})\]|\["([^"]*)"\]|\['([^']*)'\]""")


def parse_path(text: str) -> tuple[str | int, ...]:
    """The steps of `data.prices[0].usd`, `$.data["a.b"]` or `$`.

    A step after a dot is always text. On a list, one that is all digits is an index.
    """
    rest = text[1:] if re.match(r"\$($|[.\[])", text) else text if text[:1] == "[" else f".{text}"
    if _STEP.sub("", rest):
        raise InvalidInput(f"{quote(text)} is not a path, like data.prices[0].usd.")
    return tuple(
        int(step[2]) if step[2] else step[step.lastindex or 0] for step in _STEP.finditer(rest)
    )
