"""A node, as one wallet sees it."""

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
from piecework.nodeapi.errors import BadAnswer, OutcomeUnknown, Refused, error_of
from piecework.nodeapi.http import Http, HttpResponse, retrying
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import cid_of, is_cid
from piecework.protocol.keys import Wallet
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
from piecework.runtime.coalesce import READ_LANES, Coalescer

W = TypeVar("W", bound=Wire)

MAX_BLOB_BYTES = 200 * 2**20
# A request is held until its operations are mined. With too few lanes, an operation that arrives
# meanwhile would miss the block.
RELAY_LANES = 32
RELAY_SECS = 900
# Before each new signature. The node's own reading of a clock that jumped may be a second old.
STALE_PAUSES = (0, 1.1, 1.1)
MAX_DECIMALS = 36
_BEFORE_LOGIN = ("/auth/", "/evm/chain")
_JSON = {"content-type": "application/json"}


class NodeClient:
    """Call `connect()` before `info`, `domains` or `now()`. Requests connect by themselves.

    A failure that is known to have changed nothing is retried for about a second, or a few if the
    node is at a limit. Riding out more is the caller's decision: see `is_transient` and `backoff`.
    """

    def __init__(
        self, url: str, wallet: Wallet, *, role: Literal["client", "provider"] = "client"
    ) -> None:
        self.wallet = wallet
        self._role = role
        self._http = Http(url)
        self.url = self._http.url
        self._chain: tuple[ChainInfo, Domains] | None = None
        self._connecting = Coalescer(self._read_chain, lanes=1, max_items=2**32)
        self._time_seen = (0, 0.0)
        self._session: SessionGrant | None = None
        self._names_itself = False
        self._logging_in = Coalescer(self._log_in, lanes=1, max_items=2**32)
        self._relaying = Coalescer(
            self._send_ops, lanes=RELAY_LANES, max_items=MAX_OPS, max_size=MAX_OPS_BODY - 16
        )
        self._small_blobs = Coalescer(
            self._fetch_small_blobs, lanes=READ_LANES, max_items=MAX_BLOBS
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
        """What the node said of the chain when it was first asked."""
        if self._chain is None:
            await self.refresh()
        return self.info

    async def refresh(self) -> ChainInfo:
        """Today's fees, SLAs and time. What we sign for stays as `connect()` found it."""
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
        """The chain's time: the latest that the node told us, plus what has passed since."""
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
        """Logs in if need be. A provider's session names its `provider_id`."""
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
        reply: type[W],
        *,
        params: Mapping[str, str | int | float] | None = None,
        session: bool = False,
        held_secs: float = 0,
    ) -> W:
        """Give a long poll's `held_secs`, so that it keeps no other request waiting."""
        await self.connect()
        body = await self._json("GET", path, params=params, session=session, held_secs=held_secs)
        return self.parse(reply, body)

    async def call(
        self,
        method: str,
        path: str,
        reply: type[W],
        *,
        body: Wire,
        session: bool = False,
        write: bool = False,
        held_secs: float = 0,
        expect: int = 200,
    ) -> W:
        """A `write` changes the chain: it may be held until mined, and raise `OutcomeUnknown`."""
        await self.connect()
        answer = await self._json(
            method,
            path,
            content=self._encode(body),
            headers=_JSON,
            session=session,
            write=write,
            held_secs=RELAY_SECS if write else held_secs,
            expect=expect,
        )
        return self.parse(reply, answer)

    def parse(self, reply: type[W], body: Any) -> W:
        return _parse(reply, body, self.info.decimals)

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
        headers = dict(headers or {})
        for _ in range(2):
            grant = await self.session() if session else None
            grant = grant or (self._session if self._names_itself else None)
            if grant is not None:
                headers["authorization"] = f"Bearer {grant.token}"
            answer = await self._http.exchange(
                method, path, headers=headers, write=write, **request
            )
            if answer.status == expect:
                return answer
            if answer.status != 401 or grant is None:
                break
            self._forget(grant)
        # A crowded node keeps room for providers and for wallets that have paid.
        crowded = answer.status == 429 and answer.retryable
        if crowded and grant is None and not path.startswith(_BEFORE_LOGIN):
            self._names_itself = True
            with suppress(PieceworkError):
                await self.session()
        raise error_of(
            answer.status,
            answer.json(),
            retryable=answer.retryable,
            write=write,
            retry_after=answer.retry_after,
        )

    def _forget(self, grant: SessionGrant | None) -> None:
        # Many requests find out at once, and only the first may cost a new session.
        if self._session is grant:
            self._session = None

    # Blobs

    async def download(self, cid: str, *, max_bytes: int = MAX_BLOB_BYTES) -> bytes:
        """The bytes that `cid` names. Else `NotFound`, `TooLarge` or `BadAnswer`."""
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
        answer = await self.call("POST", "/v1/blobs", SmallBlobs, body=BlobsRequest(cids=cids))
        return [answer.blobs.get(cid) for cid in cids]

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
        """Put `op` on chain, in one request with whatever else is being relayed.

        Returns the answer's body, which `parse` reads as `Posted`, `Cancelled` or `Relayed`.
        `Refused` carries the contract's error. After `OutcomeUnknown` the same op may safely be
        relayed again, but a refusal then may only mean that the first one landed.
        """
        await self.connect()
        line = self._encode(await self._fitted(op))
        needs_session = isinstance(op, ProviderOp)

        async def attempt() -> JsonObject:
            for _ in range(2):
                grant = self._session
                answer = await self._relaying((line, needs_session), len(line) + 1)
                if answer.status in (200, 201):
                    return answer.body
                if answer.status != 401:
                    break
                self._forget(grant)
            raise error_of(
                answer.status,
                answer.body,
                retryable=answer.retryable,
                write=True,
                retry_after=answer.retry_after or 0,
            )

        return await retrying(attempt)

    async def relay_dated(self, sign: Callable[[int], Op]) -> JsonObject:
        """Relay `sign(issued_at)`, signing again if the chain finds that date stale."""
        await self.connect()
        issued_at = self.now()
        for pause in STALE_PAUSES:
            try:
                return await self.relay(sign(issued_at))
            except Refused as refusal:
                if refusal.code != "StaleOp":
                    raise
            await asyncio.sleep(pause)
            await self.refresh()
            # An identity or a capacity request is stale until it is dated after the last one.
            close_to_now = abs(issued_at - self.now()) <= len(STALE_PAUSES)
            issued_at = max(self.now(), issued_at + 1) if close_to_now else self.now()
        return await self.relay(sign(issued_at))

    async def _fitted(self, op: Op) -> Op:
        """`op`, with a payload that is too large for a request uploaded instead."""
        if isinstance(op, Submission) and op.container and len(op.container) > MAX_INLINE_BYTES:
            cid = await self.upload(op.container, "input")
            return op.model_copy(update={"container": None, "container_cid": cid})
        if isinstance(op, SettleOp) and op.result and len(op.result) > MAX_INLINE_BYTES:
            cid = await self.upload(op.result, "result")
            return op.model_copy(update={"result": None, "result_cid": cid})
        return op

    async def _send_ops(self, ops: list[tuple[bytes, bool]]) -> list[OpAnswer]:
        answer = await self._request(
            "POST",
            "/evm/ops/many",
            content=b'{"ops":[' + b",".join(line for line, _ in ops) + b"]}",
            headers=_JSON,
            session=any(needs_session for _, needs_session in ops),
            write=True,
            held_secs=RELAY_SECS,
        )
        try:
            answers = self.parse(ManyAnswers, answer.json()).answers
        except BadAnswer:
            answers = []
        if len(answers) != len(ops):
            raise OutcomeUnknown("The node's answer does not say what became of each operation.")
        return answers


def _parse(reply: type[W], body: Any, decimals: int) -> W:
    try:
        return reply.from_wire(body, decimals)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise BadAnswer(
            f"The node's answer is not a valid {reply.__name__}: see {field[:80]!r}."
        ) from None
