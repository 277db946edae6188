"""The loader of YAML and JSON text.

Only PyYAML's parser is used. Its resolver would read `4000e6` as text, `0.05` as a float, an
address as a number and `no` as false, and its composer cannot be stopped at a limit.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import yaml

from piecework.conditions.errors import JobFileError
from piecework.conditions.source.document import DocNode, Place, SizeLimit, quote

MAX_FILE_BYTES = 256 * 1024
MAX_ALIASES = 100

_NULLS = ("", "~", "null", "Null", "NULL")
_TAB_INDENT = re.compile(r" *\t")
_QUOTE_IT = "Put the whole value in quotes"
_HINT = (
    "Check the indentation and the brackets. If a value starts with a quote or a symbol, or holds "
    "`: ` or brackets, put the whole value in quotes."
)
# What pasting leaves in a line, with a better hint for each.
_PASTED = {
    "\xa0": "This line holds a no-break space (U+00A0). Replace it with a plain space.",
    r"^\s*```": "This line is a Markdown fence. Remove it, and the one at the end.",
    r"^\s*(//|/\*)": "A comment starts with #, in JSON too.",
}


def read_yaml(text: str, file: str = "") -> DocNode:
    if len(text) > MAX_FILE_BYTES or len(text.encode(errors="replace")) > MAX_FILE_BYTES:
        raise Place(file).error(f"The job file is over the size limit of {MAX_FILE_BYTES:,} bytes.")
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    try:
        return _Reader(text, file).document()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        cause = f"Remove the control character U+{error.character:04X}."
        raise Place(file, line).error(cause) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None


class _TabLoader(yaml.BaseLoader):
    """Accepts a tab wherever a space separates tokens, as YAML does and PyYAML does not.

    Replacing the tabs in the text instead would change those inside values.
    """

    def peek(self, index: int = 0) -> str:
        character: str = super().peek(index)
        return " " if character == "\t" else character


class _Reader:
    def __init__(self, text: str, file: str):
        self._events: Iterator[yaml.Event] = yaml.parse(text, _TabLoader)
        self._text, self._file = text, file
        self._anchors: dict[str, DocNode] = {}
        self._aliases = 0
        self._limit = SizeLimit()

    def document(self) -> DocNode:
        documents: list[DocNode] = []
        while not isinstance(event := next(self._events), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, self._place(event), 0, in_flow=False)
                if node.value is not None:
                    documents.append(node)
                if len(documents) > 1:
                    raise node.error("A second document starts here. A file holds one job.")
        if not documents:
            raise Place(self._file, 1).error("The job file is empty.")
        return documents[0]

    def _reject_tab_indent(self, event: yaml.Event) -> None:
        start, end = event.start_mark, event.end_mark
        assert start is not None
        assert end is not None
        if end.index > start.index and _TAB_INDENT.match(self._text, start.index - start.column):
            raise self._place(event).error("YAML is indented with spaces, not tabs.")

    def _place(self, event: yaml.Event, path: str = "") -> Place:
        assert event.start_mark is not None
        return Place(self._file, event.start_mark.line + 1, path)

    def _node(self, event: yaml.Event, place: Place, depth: int, *, in_flow: bool) -> DocNode:
        self._limit.count(place, depth)
        if not in_flow:
            self._reject_tab_indent(event)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise place.error(f"YAML reads `!` as a tag. {_QUOTE_IT}, and negate with `not`.")
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, place, in_flow)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = DocNode(self._sequence(place, depth + 1, bool(event.flow_style)), place)
        else:
            node = DocNode(self._mapping(place, depth + 1, bool(event.flow_style)), place)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _sequence(self, place: Place, depth: int, in_flow: bool) -> list[DocNode]:
        items: list[DocNode] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            here = self._place(event, place.path_to(len(items)))
            items.append(self._node(event, here, depth, in_flow=in_flow))
        return items

    def _mapping(self, place: Place, depth: int, in_flow: bool) -> dict[str, DocNode]:
        entries: dict[str, DocNode] = {}
        merged: dict[str, DocNode] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, self._place(event, place.path), depth, in_flow=in_flow)
            if not isinstance(key.value, str):
                raise key.error("A key is a plain name.")
            here = replace(key.place, path=place.path_to(key.value))
            if key.value in entries:
                first = entries[key.value].place.line
                raise here.error(f"Duplicate key {quote(key.value)}: it is on line {first} too.")
            node = self._node(next(self._events), here, depth, in_flow=in_flow)
            if key.value == "<<":
                for base in node.one_or_more():
                    merged = base.entries() | merged
            else:
                entries[key.value] = node
        return merged | entries

    def _alias(self, anchor: str, place: Place, depth: int) -> DocNode:
        self._aliases += 1
        if self._aliases > MAX_ALIASES:
            raise place.error(f"More than {MAX_ALIASES} aliases, which is the limit.")
        if anchor not in self._anchors:
            raise place.error(
                f"YAML reads `*` as an alias, and no finished value above is named {quote(anchor)}."
                f" If this is text, quote it."
            )
        # Shared, not copied, but whoever walks the document pays for it at each use.
        pending = [(self._anchors[anchor], depth)]
        while pending:
            node, level = pending.pop()
            self._limit.count(place, level)
            inside = list(node.value.values()) if isinstance(node.value, dict) else node.value
            if isinstance(inside, list):
                pending += [(child, level + 1) for child in inside]
        return replace(self._anchors[anchor], place=place)


def _scalar(event: yaml.ScalarEvent, place: Place, in_flow: bool) -> DocNode:
    text, bare = event.value, not event.style and event.tag is None
    if bare and text in _NULLS:
        return DocNode(None, place)
    if bare and in_flow and text.count("(") > text.count(")"):
        raise place.error(
            f"YAML ends {quote(text)} at the comma, because it is inside [ ] or {{ }}. "
            f'{_QUOTE_IT}, like ["=min(a, b)"].'
        )
    try:
        # JSON writes a character past U+FFFF as two escapes, which PyYAML leaves apart.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise place.error("This holds half of a \\u surrogate pair, which is not text.") from None
    return DocNode(text, place, bare=bare)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> JobFileError:
    """Return PyYAML's error with its line and one hint."""
    mark, start, problem = error.problem_mark, error.context_mark, error.problem
    assert mark is not None
    # An unfinished token or bracket is noticed late, so the error is placed where it starts.
    if start and (
        isinstance(error, yaml.scanner.ScannerError) or text.startswith(("[", "{"), start.index)
    ):
        mark, problem = start, f"{error.context}, {problem} on line {mark.line + 1}"
    lines = text.split("\n")
    # The parser may fail only on the line after the mistake, or later after a bad first line.
    for number in (mark.line, mark.line - 1, 0):
        for pattern, hint in _PASTED.items():
            if 0 <= number < len(lines) and re.search(pattern, lines[number]):
                return Place(file, number + 1).error(hint)
    return Place(file, mark.line + 1).error(f"Not valid YAML: {problem}. {_HINT}")
