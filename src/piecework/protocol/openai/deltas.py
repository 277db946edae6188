"""The deltas of a streamed chat completion: which are billed, and how they add up to a message."""

from typing import Any

from piecework.protocol.payloads import JsonObject

# Some servers repeat these in every delta, so they are never joined.
_LABELS = frozenset({"role", "id", "type", "name"})


def has_content(chunk: JsonObject) -> bool:
    """Return whether a chunk carries output: text, reasoning, a refusal or part of a tool call."""
    choices = chunk.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict) and isinstance(delta := choice.get("delta"), dict):
            for name, value in delta.items():
                if value and name != "role":
                    return True
    return False


def delta_of(message: JsonObject) -> JsonObject:
    """Return the one delta that carries a whole message."""
    if not (calls := message.get("tool_calls")):
        return message
    return message | {"tool_calls": [{"index": n} | call for n, call in enumerate(calls)]}


def message_of(deltas: list[JsonObject]) -> JsonObject:
    """Return the message that `deltas` add up to. A malformed one raises a built-in error."""
    message: JsonObject = {"role": "assistant", "content": None} | _joined(deltas)
    calls: dict[int, list[JsonObject]] = {}
    for part in message.pop("tool_calls", ()):
        fields = dict(part)
        calls.setdefault(fields.pop("index", len(calls)), []).append(fields)
    if calls:
        message["tool_calls"] = [_joined(parts) for parts in calls.values()]
    return message


def _joined(parts: list[JsonObject]) -> JsonObject:
    pieces: dict[str, list[Any]] = {}
    for part in parts:
        for name, value in part.items():
            if value is not None:
                pieces.setdefault(name, []).append(value)
    return {name: _sum_of(name, values) for name, values in pieces.items()}


def _sum_of(name: str, values: list[Any]) -> Any:
    match values[0]:
        case str() if name not in _LABELS:
            return "".join(values)
        case list():
            return [item for value in values for item in value]
        case dict():
            return _joined(values)
        case first:
            return first
