"""Replays a finished response as server-sent events. No I/O."""

from collections.abc import Iterator

from piecework.protocol.openai import CHAT, OpenAiRequest
from piecework.protocol.payloads import JsonObject, compact_json


def stream_of(call: OpenAiRequest, response: JsonObject) -> bytes:
    if call.endpoint == CHAT:
        with_usage = bool(call.body.get("stream_options", {}).get("include_usage"))
        lines = [compact_json(chunk) for chunk in _chunks(response, with_usage)]
        return b"".join(b"data: %b\n\n" % line for line in (*lines, b"[DONE]"))
    return b"".join(
        b"event: response.%b\ndata: %b\n\n"
        % (name.encode(), compact_json({"type": f"response.{name}", "sequence_number": n} | fields))
        for n, (name, fields) in enumerate(_events(response))
    )


def _chunks(completion: JsonObject, with_usage: bool) -> Iterator[JsonObject]:
    [choice] = completion["choices"]
    head = {name: value for name, value in completion.items() if name != "usage"}
    head["object"] = "chat.completion.chunk"
    said = {name: value for name, value in choice["message"].items() if value is not None}
    role, calls = said.pop("role"), said.pop("tool_calls", ())

    def chunk(delta: JsonObject, **fields: object) -> JsonObject:
        empty = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
        return head | {"choices": [empty | fields]}

    yield chunk({"role": role})
    if said:
        yield chunk(said, logprobs=choice["logprobs"])
    for n, call in enumerate(calls):
        yield chunk({"tool_calls": [call | {"index": n}]})
    yield chunk({}, finish_reason=choice["finish_reason"])
    if with_usage:
        yield head | {"choices": [], "usage": completion["usage"]}


def _events(response: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    begun = response | {"status": "in_progress", "output": []}
    begun |= {"usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for n, item in enumerate(response["output"]):
        place = {"item_id": item["id"], "output_index": n}
        is_message = item["type"] == "message"
        empty: JsonObject = {"content": []} if is_message else {"arguments": ""}
        added = item | empty | {"status": "in_progress"}
        yield "output_item.added", {"output_index": n, "item": added}
        if is_message:
            for m, part in enumerate(item["content"]):
                yield from _part_events(part, place | {"content_index": m})
        else:
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | whole
        yield "output_item.done", {"output_index": n, "item": item}
    yield response["status"], {"response": response}


def _part_events(part: JsonObject, place: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    kind = part["type"]
    name = "text" if kind == "output_text" else "refusal"
    extra: JsonObject = {"logprobs": []} if kind == "output_text" else {}
    yield "content_part.added", place | {"part": part | {name: ""}}
    yield f"{kind}.delta", place | extra | {"delta": part[name]}
    yield f"{kind}.done", place | extra | {name: part[name]}
    yield "content_part.done", place | {"part": part}
