"""A whole decoded definition as plain data, for JSON and for comparing two of them as text."""

from collections.abc import Iterator
from typing import Any

from piecework.conditions.call_text import CallDescriber
from piecework.conditions.definition import (
    CompiledCall,
    Definition,
    Mode,
    Pick,
    Read,
    Shape,
    Template,
)
from piecework.conditions.language.signatures import WORD
from piecework.conditions.program import Program, Term
from piecework.conditions.rendering import Renderer
from piecework.conditions.schedule_text import describe_schedule
from piecework.conditions.values import Type
from piecework.protocol.ids import ZERO_ADDRESS, to_hex

_SELECTOR = 4


def outline(definition: Definition) -> dict[str, Any]:
    """Return every part of a definition. Amounts are atomic units, and programs are expressions."""
    d, about, parts = definition, definition.metadata, _Outliner(definition)
    return {
        "name": about.name,
        "description": about.description,
        "labels": list(about.labels),
        "runs": d.runs or "unlimited",
        "reward": {"min": d.reward_min, "max": d.reward_max, "at_basefee": d.at_basefee},
        "schedule": d.schedule and describe_schedule(d.schedule),
        "event": d.event
        and {
            "address": d.event.emitter,
            "signature": about.event or None,
            "topic": to_hex(d.event.topic),
            "signer": None if d.event.signer == ZERO_ADDRESS else d.event.signer,
            "event_trigger": d.event.companion,
        },
        "keepers": list(d.keepers),
        "gas": d.gas,
        "on_failure": "retry" if d.retry else "fail",
        "max_failures": d.max_failures,
        "state": [
            {
                "name": each.name,
                "type": each.type.value,
                "start": parts.text(each.start, each.type),
                "on_success": parts.text(each.on_success, each.type),
                "on_error": parts.text(each.on_error, each.type),
            }
            for each in d.variables
        ],
        "reads": list(map(parts.read, d.reads)),
        "resolver": d.resolver
        and {
            "kind": d.resolver.kind.name.lower(),
            **parts.request(d.resolver.program, d.resolver.template),
            "gas": d.resolver.gas,
            "off_chain": d.off_chain,
        },
        "executions": [
            {"when": parts.text(each.when), "calls": list(map(parts.call, each.calls))}
            for each in d.executions
        ],
        "until": parts.text(d.until),
        "stop_when": parts.text(d.stop_when),
        "errors": list(about.errors),
    }


class _Outliner:
    def __init__(self, definition: Definition) -> None:
        self._renderer, self._describer = Renderer(definition), CallDescriber(definition)

    def text(self, term: Term | None, kind: Type = Type.BOOL) -> str | None:
        return None if term is None else self._renderer.text(term, kind)

    def call(self, call: CompiledCall) -> dict[str, Any]:
        to, value, *holes = call.program
        expected = Type.__members__.get(call.pick.shape.name, Type.UINT)
        request = self.request((to, *holes), call.template)
        return request | {
            "text": self._describer.text(call) or undecoded(request),
            "value": self.text(value, Type.UINT),
            "result": _position(call.pick),
            "expect": self.text(call.expect, expected),
        }

    def read(self, read: Read) -> dict[str, Any]:
        about = {"name": read.name, "type": read.type.value, "mode": read.mode.name.lower()}
        if read.mode is Mode.OUTSIDE:
            names = ("url", "path", "signer", "max_age")
            return about | {name: getattr(read, name) for name in names}
        how = {"result": _position(read.pick), "fresh": read.fresh, "gas": read.gas}
        return about | self.request(read.program, read.template) | how

    def request(self, program: Program, template: Template) -> dict[str, Any]:
        """Return a target and its calldata. A computed word is zero in `data`."""
        to, *terms = program
        computed = {
            offset: f"={self.text(term, self._renderer.type_of(term) or Type.UINT)}"
            for offset, term in zip(template.holes, terms, strict=False)
        }
        return {
            "to": self.text(to, Type.ADDRESS),
            "data": to_hex(template.data),
            "selector": to_hex(template.data[:_SELECTOR]) if template.data else None,
            "words": list(_words(template.data, computed)),
        }


def undecoded(request: dict[str, Any]) -> str | None:
    """Return a request's selector with its words, or None if it has no calldata."""
    return f"{request['selector']}({', '.join(request['words'])})" if request["selector"] else None


def _words(data: bytes, computed: dict[int, str]) -> Iterator[str]:
    """Yield the calldata after its selector. Nested calldata puts computed words out of step."""
    at = min([_SELECTOR, *computed])
    while at < len(data):
        end = min([at + WORD, *(offset for offset in computed if offset > at)])
        yield computed.get(at) or _literal(data[at:end])
        at = end


def _literal(word: bytes) -> str:
    """Format a word as what it looks like, since types are not on chain."""
    bits = int.from_bytes(word).bit_length()
    if len(word) < WORD or bits > 160:
        return to_hex(word)
    return to_hex(word[-20:]) if bits > 128 else str(int.from_bytes(word))


def _position(pick: Pick) -> str | None:
    """Return where a value is in return data: the words that hold offsets, and then its own."""
    return None if pick.shape is Shape.NONE else ".".join(map(str, (*pick.hops, pick.word)))
