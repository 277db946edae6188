"""Keeps the Responses API's conversations, for `previous_response_id` and `item_reference`."""

import hmac
import json
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from piecework.gateway.errors import GatewayError
from piecework.gateway.records import BadRecords
from piecework.protocol.openai import RESPONSES, BadRequest, OpenAiRequest, parse_request
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.runtime.sqlite import SqliteFile

log = logging.getLogger("piecework.gateway")

Storage = Literal["memory", "disk", "off"]


class Retention(NamedTuple):
    max_bytes: int
    idle_secs: int


RETENTION = {"memory": Retention(128 * 2**20, 86_400), "disk": Retention(4 * 2**30, 30 * 86_400)}
MAX_HISTORY_BYTES = 30 * 2**20

_SCHEMA = """
    CREATE TABLE entries (key BLOB PRIMARY KEY, used_at REAL, size INTEGER, sealed BLOB);
    CREATE INDEX entries_by_use ON entries (used_at, size);
"""
_FILE = SqliteFile(
    [_SCHEMA], BadRecords, "Deleting it loses only the conversations.", synchronous="NORMAL"
)
_ON_DISK = "--conversations disk (PIECEWORK_GATEWAY_CONVERSATIONS)"
_WHY_MISSING = {
    "off": "This gateway keeps no conversations: start it with --conversations memory or disk "
    "(PIECEWORK_GATEWAY_CONVERSATIONS), or send the earlier items whole.",
    "memory": "It was made with `store: false`, or was forgotten: this gateway keeps conversations "
    f"in memory, for a day or until it restarts. To keep them longer, start it with {_ON_DISK}.",
    "disk": "It was made with `store: false`, was deleted, or has long gone unused.",
}


class Turn(NamedTuple):
    request: OpenAiRequest
    history: list[Any] | None
    """The conversation's items so far, if its response is to be kept."""


class Conversations:
    """Responses and their items by id, encrypted. The least recently used make room."""

    def __init__(self, database: sqlite3.Connection, storage: Storage, secret: bytes) -> None:
        self._db = database
        self._storage = storage
        self._box = SecretBox(hmac.digest(secret, b"piecework-conversations-box-v1", "sha256"))
        self._hash_key = hmac.digest(secret, b"piecework-conversations-hash-v1", "sha256")
        self._id_key = hmac.digest(secret, b"piecework-conversations-id-v1", "sha256")
        self._size = int(database.execute("SELECT total(size) FROM entries").fetchone()[0])

    @classmethod
    @contextmanager
    def open(cls, folder: Path, storage: Storage, secret: bytes) -> Iterator[Self]:
        path = folder / "conversations.sqlite" if storage == "disk" else Path(":memory:")
        with closing(_FILE.open(path)) as database:
            with _FILE.errors(path):
                conversations = cls(database, storage, secret)
            yield conversations

    def begin(self, body: JsonObject) -> Turn:
        """Validate a request, with the items that it refers to put into its input."""
        store, previous = body.get("store"), body.get("previous_response_id")
        if not isinstance(store, bool | None):
            raise BadRequest("store", "must be true or false.")
        if not isinstance(previous, str | None):
            raise BadRequest("previous_response_id", "must be a response's id.")
        if store and self._storage == "off":
            raise BadRequest("store", f"is true. {_WHY_MISSING['off']}", "unsupported_parameter")
        with self._db:
            items = self._items(previous, body.get("input"))
        whole = body | {"input": items, "store": None, "previous_response_id": None}
        request = parse_request(RESPONSES, whole)
        is_kept = store is not False and self._storage != "off"
        echoed = request.body | {"store": is_kept, "previous_response_id": previous}
        request = replace(request, body=echoed, id_key=self._id_key)
        return Turn(request, items if is_kept else None)

    def keep(self, history: list[Any], response: JsonObject) -> None:
        """Store a response. It has been paid for, so a failure here must not withhold it."""
        size = self._size
        try:
            with self._db:
                self._put("response", response["id"], {"input": history, "response": response})
                for item in response["output"]:
                    self._put("item", item["id"], item)
                self._evict()
        except sqlite3.Error as error:
            self._size = size
            log.warning("A response could not be kept (%s).", error)

    def response(self, response_id: str) -> JsonObject:
        with self._db:
            if (entry := self._get("response", response_id)) is None:
                message = f"There is no such response. {_WHY_MISSING[self._storage]}"
                raise GatewayError(404, "response_not_found", message)
        return dict(entry["response"])

    def delete(self, response_id: str) -> JsonObject:
        output = self.response(response_id)["output"]
        with self._db:
            self._remove("key = ?", self._key("response", response_id))
            for item in output:
                self._remove("key = ?", self._key("item", item["id"]))
        return {"id": response_id, "object": "response", "deleted": True}

    def _items(self, previous: str | None, given: Any) -> Any:
        if isinstance(given, str) and given:
            given = [{"role": "user", "content": given}]
        elif given is None and previous:
            given = []
        if not isinstance(given, list):
            return given
        items, room = [], MAX_HISTORY_BYTES
        if previous is not None:
            earlier = self._referred("response", previous, "previous_response_id")
            items = earlier["input"] + earlier["response"]["output"]
        for n, item in enumerate(given):
            if _is_reference(item):
                item = self._referred("item", item["id"], f"input[{n}]")
                # Checked as it grows, since a short body can name one large item many times.
                if (room := room - len(compact_json(item))) < 0:
                    break
            items.append(item)
        if room < 0 or (previous and len(compact_json(items)) > MAX_HISTORY_BYTES):
            message = f"The conversation has passed {MAX_HISTORY_BYTES:,} bytes. Start another."
            raise GatewayError(413, "request_too_large", message)
        return items

    def _referred(self, kind: str, name: str, param: str) -> Any:
        if (entry := self._get(kind, name)) is None:
            code = "previous_response_not_found" if kind == "response" else "item_not_found"
            raise BadRequest(param, f"names no known {kind}. {_WHY_MISSING[self._storage]}", code)
        return entry

    def _get(self, kind: str, name: str) -> Any:
        if self._storage == "off":
            return None
        now = time.time()
        use = "UPDATE entries SET used_at = ? WHERE key = ? AND used_at > ? RETURNING sealed"
        values = (now, self._key(kind, name), now - RETENTION[self._storage].idle_secs)
        rows = self._db.execute(use, values).fetchall()
        try:
            return json.loads(self._box.decrypt(rows[0][0])) if rows else None
        except CryptoError:
            return None

    def _put(self, kind: str, name: str, value: Any) -> None:
        key, sealed = self._key(kind, name), bytes(self._box.encrypt(json.dumps(value).encode()))
        self._remove("key = ?", key)
        row = (key, time.time(), len(sealed), sealed)
        self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
        self._size += len(sealed)

    def _evict(self) -> None:
        retention = RETENTION[self._storage]
        self._remove("used_at <= ?", time.time() - retention.idle_secs)
        oldest = "used_at = (SELECT min(used_at) FROM entries)"
        while self._size > retention.max_bytes and self._remove(oldest):
            pass

    def _remove(self, condition: str, *values: object) -> bool:
        query = f"DELETE FROM entries WHERE {condition} RETURNING size"
        sizes = self._db.execute(query, values).fetchall()
        self._size -= sum(size for (size,) in sizes)
        return bool(sizes)

    def _key(self, kind: str, name: str) -> bytes:
        return hmac.digest(self._hash_key, ascii((kind, name)).encode(), "sha256")


def response_in(content: bytes) -> JsonObject | None:
    """Return the finished response that a reply ends with, whole or as its last event."""
    last = json.loads(content.rpartition(b"\ndata: ")[2])
    response: JsonObject = last["response"] if content.startswith(b"event: ") else last
    return response if response.get("status") in ("completed", "incomplete") else None


def _is_reference(item: Any) -> bool:
    """Return whether this is an `item_reference`. Its `type` is optional, so a bare id counts."""
    if not (isinstance(item, dict) and isinstance(item.get("id"), str)):
        return False
    return item.get("type") == "item_reference" or not (item.get("type") or "role" in item)
