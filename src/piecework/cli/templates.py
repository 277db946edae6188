"""The job files of examples/, wherever piecework is installed."""

from itertools import takewhile
from pathlib import Path

from piecework.protocol.errors import InvalidInput

_PACKAGE = Path(__file__).parents[1]
# The build copies them into a wheel. An editable install reads the checkout's own.
_IN_A_WHEEL = _PACKAGE / "examples"
_FOLDER = _IN_A_WHEEL if _IN_A_WHEEL.is_dir() else _PACKAGE.parents[1] / "examples"


def template_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def template_text(name: str) -> str:
    stem, names = name.lower().removesuffix(".yaml"), template_names()
    if stem not in names:
        raise InvalidInput(f"There is no template {name!r}. Choose from: {', '.join(names)}.")
    return (_FOLDER / f"{stem}.yaml").read_text("utf-8")


def template_summary(name: str) -> str:
    """Return the first sentence of the comment at the top of a template."""
    comment = takewhile(lambda line: line.startswith("# "), template_text(name).splitlines())
    words = " ".join(line.removeprefix("# ") for line in comment)
    return words.partition(". ")[0].removesuffix(".") + "."
