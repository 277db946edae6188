"""The listener's paid routes: OpenAI's chat and embeddings, behind x402's 402."""

import asyncio
import logging
import secrets
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from piecework.protocol.bounded_json import RESULT_LIMITS, TASK_LIMITS, BadJson, parse_json
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import to_hex
from piecework.protocol.model_cards import billable_units_in
from piecework.protocol.money import price
from piecework.protocol.openai import (
    CHAT,
    EMBEDDINGS,
    BadRequest,
    OpenAiRequest,
    WrongShape,
    build_response,
    encoder_for,
    parse_request,
)
from piecework.protocol.openai.errors import error_body
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.runtime.http.server import bounded_stream, until_disconnected
from piecework.runtime.limits import ConcurrencyLimit
from piecework.worker.backends.base import Refusal, Request
from piecework.worker.channels.runner import CallRunner, Stopper
from piecework.worker.jobs.containers import offload
from piecework.worker.listing import Listing, TokenRates
from piecework.worker.x402.errors import failure_of
from piecework.worker.x402.seller import Purchase, Seller
from piecework.worker.x402.wire import (
    PAYMENT_REQUIRED,
    PAYMENT_RESPONSE,
    PAYMENT_SIGNATURE,
    PaymentRejected,
    decode_payment,
    encode_header,
)

log = logging.getLogger("piecework.worker")

# Of all request bodies at once. They are read before anything is paid.
MAX_HELD_BYTES = 256 * 2**20
LAST_WRITE_SECS = 30
_NO_STORE = {"cache-control": "no-store"}


@dataclass(frozen=True)
class _PricedCall:
    request: OpenAiRequest
    listing: Listing
    rates: TokenRates
    """Those of its offer. The listing's may change while it runs."""
    units_in: int

    def price_of(self, units_out: int) -> int:
        return price(self.rates.rate_in, self.units_in, self.rates.rate_out, units_out)

    @property
    def ceiling(self) -> int:
        return self.price_of(self.request.units_out)


def paid_routes(seller: Seller, runner: CallRunner) -> list[Route]:
    if not seller.terms.can_sell:
        log.info("Stock x402 clients are not served: this chain lacks x402's own contracts.")
        return []
    endpoint = _PaidEndpoint(seller, runner)
    return [Route(path, endpoint, methods=["GET", "POST"]) for path in (CHAT, EMBEDDINGS)]


class _PaidEndpoint:
    """An ASGI application. A POST buys a call, and a GET asks for a refund."""

    def __init__(self, seller: Seller, runner: CallRunner) -> None:
        self._seller = seller
        self._runner = runner
        self._max_body_bytes = max(each.model.max_task_bytes for each in runner.listings.values())
        self._bodies = ConcurrencyLimit(
            MAX_HELD_BYTES,
            lambda _: Refusal("busy", "The provider holds too many large requests. Try again."),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:
            try:
                response = await self._respond(HttpRequest(scope, receive, send), send, held)
            except ClientDisconnect:
                return
            except (Refusal, InvalidInput) as error:
                response = _failed(error)
        if response is not None:
            await response(scope, receive, send)

    async def _respond(self, http: HttpRequest, send: Send, held: ExitStack) -> Response | None:
        """Return the response, or None if it was a stream and has been sent."""
        call = await self._read_call(http, held) if http.method == "POST" else None
        terms = self._seller.terms
        amount = terms.amount_for(call.ceiling if call else 1)
        rejection = None
        if header := http.headers.get(PAYMENT_SIGNATURE):
            try:
                payment = decode_payment(header, terms.network)
                if payment.type == "refund":
                    receipt = await self._seller.refund(terms, payment)
                    return _json(b"{}", 200, {PAYMENT_RESPONSE: encode_header(receipt)})
                if call is None:
                    raise PaymentRejected("payload_type", "A GET takes only a refund. Use POST.")
                purchase = await self._seller.accept(terms, payment, amount)
                with self._seller.admit(purchase, call.ceiling):
                    return await _Delivery(self._runner, call, purchase, http, send).run()
            except PaymentRejected as error:
                rejection = error
                self._runner.outcomes["payment_rejected"] += 1
        required = terms.payment_required(
            str(http.url), amount, rejection, self._seller.clock_ahead
        )
        message = str(rejection or "Pay with x402's batch-settlement scheme.")
        body = error_body(402, rejection.error if rejection else "payment_required", message)
        return _json(
            compact_json({"error": body}), 402, {PAYMENT_REQUIRED: encode_header(required)}
        )

    async def _read_call(self, http: HttpRequest, held: ExitStack) -> _PricedCall:
        def read() -> _PricedCall:
            try:
                request = parse_request(http.scope["path"], parse_json(body, TASK_LIMITS))
            except BadJson as error:
                raise BadRequest(None, f"The body {error.cause}.", "invalid_json") from None
            listing = self._runner.listing_of(request.model)
            if len(body) > listing.model.max_task_bytes:
                raise _too_large(listing.model.max_task_bytes)
            units_in = billable_units_in(listing.model.backend.card, request.input)
            return _PricedCall(request, listing, listing.rates, units_in)

        limit, pieces = self._max_body_bytes, []
        async for piece in bounded_stream(http, limit, _too_large(limit)):
            held.enter_context(self._bodies.hold(len(piece)))
            pieces.append(piece)
        body = b"".join(pieces)
        return await offload(body, read)


class _Delivery:
    """Runs one admitted call, and charges for it. It stops the model if the client leaves."""

    def __init__(
        self,
        runner: CallRunner,
        call: _PricedCall,
        purchase: Purchase,
        http: HttpRequest,
        send: Send,
    ) -> None:
        self._runner = runner
        self._call = call
        self._purchase = purchase
        self._http = http
        self._send = send
        self._stopper = Stopper()
        self._is_streaming = False
        self._request = Request(
            to_hex(secrets.token_bytes(32)),
            purchase.account.config.payer,
            call.request.input,
            call.units_in,
            call.request.units_out,
            is_call=True,
        )

    async def run(self) -> Response | None:
        watching = asyncio.create_task(self._stop_on_disconnect())
        try:
            if self._call.request.stream:
                await self._stream()
                return None
            return await self._whole()
        except (Refusal, WrongShape) as error:
            # The call is free, but the client must still learn of its deposit.
            response = _failed(error)
            response.headers[PAYMENT_RESPONSE] = encode_header(self._purchase.receipt())
            self._runner.outcomes[failure_of(error)[1]["code"]] += 1
            return response
        finally:
            watching.cancel()

    async def _whole(self) -> Response:
        def encode() -> bytes:
            result, now = parse_json(body, RESULT_LIMITS), int(time.time())
            call_id = self._request.job_id
            return compact_json(build_response(call.request, result, call_id, now, is_job=False))

        call = self._call
        body, units_out = await self._runner.run(call.listing, self._request, self._stopper)
        content = await offload(body, encode)
        receipt = await self._charge(units_out)
        return _json(content, 200, {PAYMENT_RESPONSE: encode_header(receipt)})

    async def _stream(self) -> None:
        async def relay(data: bytes) -> None:
            try:
                events = encoder.feed(parse_json(data, RESULT_LIMITS))
            except (WrongShape, BadJson):
                raise Refusal("backend_error", "The model sent a malformed chunk.") from None
            await self._write(events)

        call, stopper = self._call, self._stopper
        encoder = encoder_for(call.request, self._request.job_id, int(time.time()))
        try:
            units_out = await self._runner.stream(call.listing, self._request, stopper, relay)
        except Refusal as error:
            if not self._is_streaming:
                raise
            self._runner.outcomes[error.code] += 1
            last = encoder.fail(failure_of(error)[1])
        else:
            await self._charge(units_out)
            if reason := stopper.reason:
                last = encoder.fail(error_body(504, reason, "The stream was stopped early."))
            else:
                last = encoder.end({}, call.units_in, units_out)
        # A reader that has stalled must not keep its call's ceiling reserved.
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WRITE_SECS):
                await self._write(last, more=False)

    async def _write(self, events: bytes, *, more: bool = True) -> None:
        if not self._is_streaming:
            # The receipt leaves before the cost is known, so the client's next call is corrected.
            headers = {
                "content-type": "text/event-stream",
                "x-accel-buffering": "no",
                PAYMENT_RESPONSE: encode_header(self._purchase.receipt()),
            } | _NO_STORE
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
            self._is_streaming = True
        await self._send({"type": "http.response.body", "body": events, "more_body": more})

    async def _charge(self, units_out: int) -> JsonObject:
        self._runner.outcomes[self._stopper.reason or "completed"] += 1
        return await self._purchase.charge(self._call.price_of(units_out))

    async def _stop_on_disconnect(self) -> None:
        await until_disconnected(self._http.receive)
        self._stopper.stop()


def _json(content: bytes, status: int, headers: dict[str, str]) -> Response:
    return Response(content, status, headers | _NO_STORE, "application/json")


def _failed(error: Refusal | InvalidInput | WrongShape) -> Response:
    status, body = failure_of(error)
    return _json(compact_json({"error": body}), status, {})


def _too_large(limit: int) -> Refusal:
    return Refusal("task_too_large", f"The limit is {limit:,} bytes.")
