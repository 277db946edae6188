"""A node's API, as calls for one wallet: reads, sessions, blobs and gasless operations."""

import asyncio
import io
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self, TypeVar

import aiohttp
from pydantic import ValidationError

from piecework.keys.development import reject_development_key
from piecework.keys.wallet import Wallet
from piecework.nodeapi.errors import BadAnswer, OpRejected, OutcomeUnknown, error_of
from piecework.nodeapi.http import Http, HttpResponse
from piecework.nodeapi.retries import retrying
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import cid_of, is_cid
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.protocol.signing import Domains
from piecework.protocol.wire.base import MAX_BLOBS, MAX_INLINE_BYTES, MAX_OPS, MAX_OPS_BODY, Wire
from piecework.protocol.wire.discovery import (
    BlobsRequest,
    ChainInfo,
    File,
    Nonce,
    SessionGrant,
    SessionRequest,
    SmallBlobs,
)
from piecework.protocol.wire.ops import ManyAnswers, Op, OpAnswer, ProviderOp, SettleOp
from piecework.protocol.wire.orders import Submission
from piecework.runtime.coalesce import READ_CONCURRENCY, Coalescer

W = TypeVar("W", bound=Wire)

MAX_BLOB_BYTES = 200 * 2**20
# A request is held until its operations are mined. With too few at once, an operation that arrives
# meanwhile would miss the block.
RELAY_CONCURRENCY = 32
RELAY_SECS = 900
# Before each new signature. The node's own reading of a clock that jumped may be a second old.
STALE_PAUSES = (0, 1.1, 1.1)
MAX_DECIMALS = 36
_BEFORE_LOGIN = ("/auth/", "/evm/chain")
_JSON = {"content-type": "application/json"}


class NodeClient:
    """One wallet's connection to a node. Call `connect()` before `info`, `domains` or `now()`.

    A failure that is known to have had no effect is retried briefly. Waiting out a longer outage is
    the caller's decision: see `is_transient`.
    """

    def __init__(
        self, url: str, wallet: Wallet, *, role: Literal["client", "provider"] = "client"
    ) -> None:
        self.wallet = wallet
        self._role = role
        self._http = Http(url)
        self.url = self._http.url
        self._chain: tuple[ChainInfo, Domains] | None = None
        self._connecting = Coalescer(self._read_chain)
        self._time_seen = (0, 0.0)
        self._session: SessionGrant | None = None
        self._always_authenticate = False
        self._logging_in = Coalescer(self._log_in)
        self._relaying = Coalescer(
            self._send_ops,
            concurrency=RELAY_CONCURRENCY,
            max_items=MAX_OPS,
            max_size=MAX_OPS_BODY - 16,
        )
        self._small_blobs = Coalescer(
            self._fetch_small_blobs, concurrency=READ_CONCURRENCY, max_items=MAX_BLOBS
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for coalescer in (self._relaying, self._small_blobs, self._logging_in, self._connecting):
            await coalescer.close()
        await self._http.close()

    # The chain

    async def connect(self) -> ChainInfo:
        """Return the chain's parameters, which are fetched only once."""
        if self._chain is None:
            await self.refresh()
        return self.info

    async def refresh(self) -> ChainInfo:
        """Fetch the current fees, SLAs and time. The signing domains never change."""
        return await self._connecting(None)

    @property
    def info(self) -> ChainInfo:
        assert self._chain is not None, "connect() comes first"
        return self._chain[0]

    @property
    def domains(self) -> Domains:
        assert self._chain is not None, "connect() comes first"
        return self._chain[1]

    def now(self) -> int:
        """Return the chain's time: the node's last report of it, plus the time since."""
        assert self._chain is not None, "connect() comes first"
        seen, seen_at = self._time_seen
        return seen + int(time.monotonic() - seen_at)

    async def _read_chain(self, callers: list[None]) -> list[ChainInfo]:
        body = await self._json("GET", "/evm/chain")
        decimals = body.get("decimals")
        if type(decimals) is not int or not 0 <= decimals <= MAX_DECIMALS:
            raise BadAnswer(f"The server at {self.url} is not a piecework node. Check the URL.")
        info = _parse(ChainInfo, body, decimals)
        if self._chain is None:
            # Whatever a file says, this is the chain that the key would sign for.
            reject_development_key(self.wallet, info.chain_id)
            self._chain = (info, info.domains)
        elif (info.domains, info.decimals) != (self.domains, self.info.decimals):
            raise BadAnswer(f"The node at {self.url} now serves another deployment than before.")
        return [info] * len(callers)

    # Sessions

    async def session(self) -> SessionGrant:
        """Return the session, and log in if there is none."""
        return self._session or await self._logging_in(None)

    async def _log_in(self, callers: list[None]) -> list[SessionGrant]:
        if self._session is None:
            address = self.wallet.address
            nonce = (await self.get("/auth/nonce", Nonce, params={"address": address})).nonce
            signature = self.wallet.sign(self.domains.session(address, nonce))
            login = SessionRequest(
                address=address, nonce=nonce, signature=signature, role=self._role
            )
            self._session = await self.call("POST", "/auth/session", SessionGrant, body=login)
        return [self._session] * len(callers)

    # Requests

    async def get(
        self,
        path: str,
        schema: type[W],
        *,
        params: Mapping[str, str | int | float] | None = None,
        session: bool = False,
        held_secs: float = 0,
    ) -> W:
        """Send a GET. Give a long poll's `held_secs`, so that it blocks no other request."""
        await self.connect()
        body = await self._json("GET", path, params=params, session=session, held_secs=held_secs)
        return self.parse(schema, body)

    async def call(
        self,
        method: str,
        path: str,
        schema: type[W],
        *,
        body: Wire,
        session: bool = False,
        write: bool = False,
        held_secs: float = 0,
        expect: int = 200,
    ) -> W:
        """Send a JSON body. A `write` may be held until it is mined, and raise `OutcomeUnknown`."""
        await self.connect()
        response = await self._json(
            method,
            path,
            content=self._encode(body),
            headers=_JSON,
            session=session,
            write=write,
            held_secs=RELAY_SECS if write else held_secs,
            expect=expect,
        )
        return self.parse(schema, response)

    def parse(self, schema: type[W], body: Any) -> W:
        return _parse(schema, body, self.info.decimals)

    def _encode(self, body: Wire) -> bytes:
        return compact_json(body.to_wire(self.info.decimals, exclude_none=True))

    async def _json(self, method: str, path: str, **request: Any) -> JsonObject:
        body = (await retrying(lambda: self._request(method, path, **request))).json()
        if not isinstance(body, dict):
            raise BadAnswer(f"The server at {self.url} is not a piecework node. Check the URL.")
        if type(body.get("now")) is int:
            self._time_seen = (body["now"], time.monotonic())
        return body

    async def _request(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        session: bool = False,
        write: bool = False,
        expect: int = 200,
        **request: Any,
    ) -> HttpResponse:
        """Send one request, once."""
        headers = dict(headers or {})
        grant = await self.session() if session else None
        grant = grant or (self._session if self._always_authenticate else None)
        if grant is not None:
            headers["authorization"] = f"Bearer {grant.token}"
        response = await self._http.exchange(method, path, headers=headers, write=write, **request)
        if response.status == expect:
            return response
        if response.status == 401:
            self._forget(grant)
        # A busy node reserves capacity for providers and for wallets that have paid.
        is_limited = response.status == 429 and response.retryable
        if is_limited and grant is None and not path.startswith(_BEFORE_LOGIN):
            self._always_authenticate = True
            with suppress(PieceworkError):
                await self.session()
        raise error_of(
            response.status,
            response.json(),
            retryable=response.retryable,
            write=write,
            retry_after=response.retry_after,
        )

    def _forget(self, grant: SessionGrant | None) -> None:
        # Many requests find out at once, and only the first may cost a new session.
        if self._session is grant:
            self._session = None

    # Blobs

    async def download(self, cid: str, *, max_bytes: int = MAX_BLOB_BYTES) -> bytes:
        """Return a verified blob, or raise `NotFound`, `ResponseTooLarge` or `BadAnswer`."""
        if not is_cid(cid):
            raise BadAnswer("The location is not a CID that its bytes can be checked against.")
        content = await self._small_blobs(cid)
        if content is None or len(content) > max_bytes:
            alone = partial(self._request, "GET", f"/ipfs/{cid}", max_bytes=max_bytes)
            content = (await retrying(alone)).content
        if cid_of(content) != cid:
            raise BadAnswer(f"The node served other bytes than those that {cid} names.")
        return content

    async def _fetch_small_blobs(self, cids: list[str]) -> list[bytes | None]:
        if len(cids) == 1:
            return [None]  # Asked for by its CID, it takes one request whatever its size.
        response = await self.call("POST", "/v1/blobs", SmallBlobs, body=BlobsRequest(cids=cids))
        return [response.blobs.get(cid) for cid in cids]

    async def upload(self, data: bytes, purpose: Literal["input", "result"]) -> str:
        """Store `data`, and return its CID."""
        form = aiohttp.FormData({"purpose": purpose})
        form.add_field("file", io.BytesIO(data), filename=purpose)
        body = form()
        content, headers = await body.as_bytes(), {"content-type": body.content_type}
        stored = await self._json(
            "POST", "/v1/files", content=content, headers=headers, session=True
        )
        cid = self.parse(File, stored).vorq.cid
        if cid != cid_of(data):
            raise BadAnswer("The node stored other bytes than those that were uploaded.")
        return cid

    # Operations

    async def relay(self, op: Op) -> JsonObject:
        """Have the node send `op`, in one request with any concurrent operations.

        Return the response's body, which `parse` reads as `Posted`, `Cancelled` or `Relayed`. After
        `OutcomeUnknown` the same op may safely be relayed again, but a revert may then only mean
        that the first copy was mined.
        """
        await self.connect()
        return await retrying(partial(self.relay_once, await self.offload_payload(op)))

    async def relay_once(self, op: Op) -> JsonObject:
        """Do what `relay` does, with no retry, for an `op` from `offload_payload`."""
        line, grant = self._encode(op), self._session
        response = await self._relaying((line, isinstance(op, ProviderOp)), len(line) + 1)
        if response.status in (200, 201):
            return response.body
        if response.status == 401:
            self._forget(grant)
        raise error_of(
            response.status,
            response.body,
            retryable=response.retryable,
            write=True,
            retry_after=response.retry_after or 0,
        )

    async def relay_dated(self, sign: Callable[[int], Op]) -> JsonObject:
        """Relay `sign(issued_at)`, signing again if the chain finds that date stale."""
        await self.connect()
        issued_at = self.now()
        for pause in STALE_PAUSES:
            try:
                return await self.relay(sign(issued_at))
            except OpRejected as error:
                if error.code != "StaleOp":
                    raise
            await asyncio.sleep(pause)
            await self.refresh()
            # An identity or a capacity request is stale until it is dated after the last one.
            close_to_now = abs(issued_at - self.now()) <= len(STALE_PAUSES)
            issued_at = max(self.now(), issued_at + 1) if close_to_now else self.now()
        return await self.relay(sign(issued_at))

    async def offload_payload(self, op: Op) -> Op:
        """Upload a payload that is too large to go inline, and return `op` with its CID."""
        if isinstance(op, Submission) and op.container and len(op.container) > MAX_INLINE_BYTES:
            cid = await self.upload(op.container, "input")
            return op.model_copy(update={"container": None, "container_cid": cid})
        if isinstance(op, SettleOp) and op.result and len(op.result) > MAX_INLINE_BYTES:
            cid = await self.upload(op.result, "result")
            return op.model_copy(update={"result": None, "result_cid": cid})
        return op

    async def _send_ops(self, ops: list[tuple[bytes, bool]]) -> list[OpAnswer]:
        response = await self._request(
            "POST",
            "/evm/ops/many",
            content=b'{"ops":[' + b",".join(line for line, _ in ops) + b"]}",
            headers=_JSON,
            session=any(needs_session for _, needs_session in ops),
            write=True,
            held_secs=RELAY_SECS,
        )
        try:
            answers = self.parse(ManyAnswers, response.json()).answers
        except BadAnswer:
            answers = []
        if len(answers) != len(ops):
            raise OutcomeUnknown("The node's response does not say what became of each operation.")
        return answers


def _parse(schema: type[W], body: Any, decimals: int) -> W:
    try:
        return schema.from_wire(body, decimals)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise BadAnswer(
            f"The node's response is not a valid {schema.__name__}: see {field[:80]!r}."
        ) from None
