"""One call in flight: its frames, the check of its receipt, and a stream's chunks."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol, Self

from piecework.client.channels.connection import Connection
from piecework.client.channels.directory import Route
from piecework.client.errors import CallInterrupted
from piecework.client.receipts import SignedReceipt
from piecework.client.results import CallResult, reported_units
from piecework.keys.wallet import signer_of
from piecework.protocol.bounded_json import RESULT_LIMITS, BadJson, parse_json
from piecework.protocol.channels.frames import ProtocolError
from piecework.protocol.channels.messages import (
    STREAM_WINDOW_BYTES,
    Call,
    Cancel,
    Chunk,
    Credit,
    End,
    Failure,
    Message,
    Voucher,
)
from piecework.protocol.channels.signing import ChannelDomains
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import price
from piecework.protocol.openai.billing import (
    UNSEEN_UNITS,
    overbilling,
    units_shown_by,
    units_shown_by_chunk,
)
from piecework.protocol.payloads import JsonObject
from piecework.runtime.tasks import clean_up, sleep_unless

# How long a stream that was left waits for its receipt.
CANCEL_SECS = 5
CHARGED_TWICE = "charged twice for a call that was repeated"


@dataclass(slots=True)
class CallRequest:
    model: str
    body: bytes
    request_id: bytes
    units_in: int
    units_out: int
    stream: bool
    may_hide_tokens: Callable[[JsonObject], bool]
    """Is given the response, or a stream's chunk with its `usage`."""
    take_other_fees: Callable[[], int]
    """Gives the gas fees of providers that failed, for this call's result to carry."""

    def ceiling_at(self, route: Route) -> int:
        return price(route.rate_in, self.units_in, route.rate_out, self.units_out)


class CallAccount(Protocol):
    """The account that pays. A call ends with one of `settle`, `release` and `lose`."""

    id: str
    domains: ChannelDomains

    def is_second_charge(self, request_id: bytes, *, replayed: bool) -> bool:
        """Return whether a lost call, which has now run again, was already counted."""

    def settle(
        self, call: "CallInFlight", receipt: SignedReceipt, *, replayed: bool
    ) -> tuple[int, int]:
        """Record a charge, and return the call's cost and the gas fee that is part of it."""

    def release(self, ceiling: int) -> None:
        """Record a call that cost nothing."""

    def lose(self, ceiling: int, request_id: bytes | None) -> None:
        """Record a call whose end was not seen, with its id if it may be repeated."""


class CallInFlight:
    def __init__(
        self,
        account: CallAccount,
        distrust: Callable[[str], PieceworkError],
        connection: Connection,
        request: CallRequest,
        route: Route,
    ) -> None:
        self.provider_id = route.provider_id
        self.request_id = request.request_id
        self.ceiling = request.ceiling_at(route)
        self.result: CallResult | None = None
        self._account = account
        self._distrust = distrust
        self._connection = connection
        self._request = request
        self._route = route
        self._call_id = 0
        self._error: PieceworkError | None = None
        self._cancelled = False
        self._changed = asyncio.Event()
        self._on_end: Callable[[bool], None] | None = None

    def send(self, voucher: Voucher | None) -> None:
        request, route = self._request, self._route
        message = Call(
            request_id=request.request_id,
            model=request.model,
            stream=request.stream,
            rate_in=route.rate_in,
            rate_out=route.rate_out,
            units_in=request.units_in,
            units_out=request.units_out,
            voucher=voucher,
        )
        self._call_id = self._connection.start(self, message, request.body)

    @property
    def has_ended(self) -> bool:
        return self.result is not None or self._error is not None

    def when_ended(self, callback: Callable[[bool], None]) -> None:
        """Have `callback` told, once the call has ended, whether its provider failed it."""
        self._on_end = callback
        if self.has_ended:
            self._report_end()

    def _report_end(self) -> None:
        if self._on_end is not None:
            self._on_end(self._error is not None and not self._cancelled)

    def cancel(self) -> None:
        """Stop the model, without waiting."""
        if not (self.has_ended or self._cancelled):
            self._cancelled = True
            self._connection.session.send(self._call_id, Cancel())

    async def answered(self, should_leave: Callable[[], Awaitable[bool]] | None = None) -> None:
        """Wait for the first reply, and raise if it is a failure. Cancelling cancels the call.

        So does `should_leave`, which is asked every second.
        """
        try:
            while should_leave is not None and not self._changed.is_set():
                await sleep_unless(1, self._changed)
                if not self._changed.is_set() and await should_leave():
                    message = f"Provider {self.provider_id} went silent after the call was sent."
                    raise CallInterrupted(self.provider_id, message)
            await self._changed.wait()
        except BaseException:
            self.cancel()
            raise
        if self._error is not None and not self._has_output():
            raise self._error

    def on_frame(self, message: Message, body: bytes) -> bool:
        if isinstance(message, End):
            self._finish(message, body)
        elif isinstance(message, Failure):
            self._error = self._connection.error_of(message)
            self._account.release(self.ceiling)
        else:
            raise ProtocolError(f"A call was answered with {type(message).__name__}.")
        self._changed.set()
        self._report_end()
        return True

    def on_lost(self, cause: str) -> None:
        if not self.has_ended:
            self._error = CallInterrupted(
                self.provider_id,
                f"The call to provider {self.provider_id} was cut short, and may have been "
                f"charged. {cause}",
            )
            request = self._request
            self._account.lose(self.ceiling, None if request.stream else request.request_id)
            self._changed.set()
            self._report_end()

    def _has_output(self) -> bool:
        return False

    def _inspect(self, response: bytes) -> tuple[JsonObject, bytes, int | None]:
        """Return the response's JSON, its hash, and the most output units that it accounts for."""
        body = _object_in(response)
        most = reported_units(body)
        if most is None and body.get("object") == "list":
            most = 0
        elif most is None and ("choices" in body or not body):
            most = len(response)  # No token is shorter than a byte.
        if not self._request.may_hide_tokens(body) and (shown := units_shown_by(body)) is not None:
            most = shown if most is None else min(most, shown)
        return body, hashlib.sha256(response).digest(), most

    def _finish(self, end: End, response: bytes) -> None:
        request, account = self._request, self._account
        body, response_hash, most_units = self._inspect(response)
        receipt = SignedReceipt(
            account.id,
            request.request_id,
            self.provider_id,
            request.model,
            hashlib.sha256(request.body).digest(),
            response_hash,
            request.units_in,
            end.units_out,
            end.charge,
            end.signature,
        )
        if fault := self._fault_in(receipt, most_units, end.replayed):
            self._error = self._distrust(fault)
            account.lose(self.ceiling, None)
            return
        cost, gas_fee = account.settle(self, receipt, replayed=end.replayed)
        other = request.take_other_fees()
        self.result = CallResult(
            response, body, receipt, cost + other, gas_fee + other, end.replayed
        )
        if end.stopped and not self._cancelled:
            self._error = CallInterrupted(
                self.provider_id,
                f"Provider {self.provider_id} cut the stream short ({end.stopped}), and charged "
                "for the chunks that it sent.",
            )

    def _fault_in(self, receipt: SignedReceipt, most: int | None, replayed: bool) -> str | None:
        digest = self._account.domains.receipt(receipt)
        if signer_of(digest, receipt.signature) != self._connection.operator:
            return "sent a receipt that it had not signed for that request and response"
        allowed = self._request.units_out if most is None else min(most, self._request.units_out)
        if receipt.units_out > allowed:
            return overbilling(receipt.units_out, allowed)
        due = price(self._route.rate_in, receipt.units_in, self._route.rate_out, receipt.units_out)
        # A replay adds no charge, and the rates may have changed since it ran.
        if receipt.charge > due and not replayed:
            return f"charged {receipt.charge:,} atomic units for a call whose price was {due:,}"
        if self._account.is_second_charge(receipt.request_id, replayed=replayed):
            return CHARGED_TWICE
        return None


class ChunkStream(CallInFlight):
    """A stream's chunks, each the JSON of one of OpenAI's. `result` is set when it has ended."""

    def __init__(
        self,
        account: CallAccount,
        distrust: Callable[[str], PieceworkError],
        connection: Connection,
        request: CallRequest,
        route: Route,
    ) -> None:
        super().__init__(account, distrust, connection, request, route)
        self._chunks: list[bytes] = []
        self._hash = hashlib.sha256()
        self._count = 0
        self._shown = UNSEEN_UNITS
        self._last_usage = b""
        self._window = STREAM_WINDOW_BYTES
        self._consumed = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def read(self) -> list[bytes]:
        """Return every chunk that is waiting, after waiting for one. Empty at the end."""
        while not (self._chunks or self.has_ended):
            self._changed.clear()
            await self._changed.wait()
        chunks, self._chunks = self._chunks, []
        if not chunks and self._error is not None and not self._cancelled:
            raise self._error
        self._consumed += sum(map(len, chunks))
        if self._consumed >= STREAM_WINDOW_BYTES // 4 and not self.has_ended:
            self._connection.session.send(self._call_id, Credit(size=self._consumed))
            self._window += self._consumed
            self._consumed = 0
        return chunks

    async def aclose(self) -> None:
        """Stop the model if it is still running, and wait briefly for the receipt."""
        if self.has_ended:
            return
        self.cancel()
        await clean_up(self._until_ended(), CANCEL_SECS)

    async def _until_ended(self) -> None:
        while not self.has_ended:
            self._changed.clear()
            await self._changed.wait()

    def on_frame(self, message: Message, body: bytes) -> bool:
        if not isinstance(message, Chunk):
            return super().on_frame(message, body)
        if self._window < 0 or not body:
            raise ProtocolError("The provider sent an empty chunk, or more than it was allowed to.")
        self._window -= len(body)
        self._hash.update(body)
        self._hash.update(b"\n")
        self._count += 1
        self._shown += units_shown_by_chunk(body)
        if b'"completion_tokens"' in body:
            self._last_usage = body
        if not self._cancelled:
            self._chunks.append(body)
            self._changed.set()
        return False

    def _has_output(self) -> bool:
        return self._count > 0

    def _inspect(self, response: bytes) -> tuple[JsonObject, bytes, int | None]:
        reported = reported_units(last := _object_in(self._last_usage))
        if reported is None or self._cancelled:
            reported = max(self._count, reported or 0)
        if not self._request.may_hide_tokens(last):
            reported = min(reported, self._shown)
        return {}, self._hash.digest(), reported


def _object_in(data: bytes) -> JsonObject:
    try:
        value = parse_json(data, RESULT_LIMITS) if data else None
    except BadJson:
        return {}
    return value if isinstance(value, dict) else {}
