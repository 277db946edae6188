"""Getting lines on chain. Here is why none is paid for twice.

A job's id comes from its owner and its container alone, and the registry takes an id once. A line's
container is on disk before anything is signed for it. It is replaced only after its job is known to
have ended unpaid. Until then every attempt, in any run and on any terms, is the same job.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from piecework.client.batch.buyer import Buyer, together
from piecework.client.batch.plan import Tariff
from piecework.client.batch.reports import Problem
from piecework.client.batch.sheet import Line, Sheet
from piecework.client.batch.state import State
from piecework.client.errors import InputTooLarge, NoProvider, SubmissionUnknown, UnknownModel
from piecework.client.orders import Draft, default_lifetime
from piecework.client.patience import Patience, note_retry, patiently
from piecework.nodeapi import NodeError, backoff
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.jobs import MAX_BATCH_LINES

LAST_POST_SECS = 30
_FULL = ("too_many_open_orders", "wallet_gas_budget", "gas_budget")

Drafted = tuple[Line, Draft]


class Orderer:
    def __init__(
        self, buyer: Buyer, state: State, sheet: Sheet, skip: Callable[[Line, Problem], None]
    ) -> None:
        self._buyer = buyer
        self._state = state
        self._sheet = sheet
        self._skip = skip
        self._posts: set[asyncio.Task[PieceworkError | None]] = set()

    async def draft(self, lines: list[tuple[Line, int]], tariff: Tariff) -> list[Drafted]:
        """Each line for its provider. One whose provider has just gone, or gone up, is left."""
        drafts = await together(self._draft(line, provider, tariff) for line, provider in lines)
        self._state.commit()
        return [(line, draft) for (line, _), draft in zip(lines, drafts, strict=True) if draft]

    async def post(
        self,
        waiting: list[Drafted],
        on_posted: Callable[[Line, Draft], None],
        is_busy: Callable[[], bool],
    ) -> None:
        """While `is_busy()`, a full node will have room again as our own orders are claimed."""
        seconds = self._buyer.settings.patience
        patience, pauses, burst = Patience(seconds), backoff(most=2), len(waiting)
        while waiting:
            sent, waiting = waiting[:burst], waiting[burst:]
            posts = [asyncio.create_task(self._post(draft)) for _, draft in sent]
            # An order that is on its way when the run stops must be seen to land, to be cancelled.
            self._posts.update(posts)
            await asyncio.wait(posts)
            self._posts.difference_update(posts)

            refused, refusal = [], None
            for (line, draft), error in zip(sent, [post.result() for post in posts], strict=True):
                if error is None:
                    on_posted(line, draft)
                elif problem := _fault_of_the_line(error):
                    self._skip(line, problem)
                elif _may_pass(error):
                    refused.append((line, draft))
                    refusal = error
                else:
                    raise error
            if refusal is None:
                continue
            waiting, burst = refused + waiting, MAX_BATCH_LINES
            if len(refused) < len(sent):
                pauses = backoff(most=2)
            if len(refused) < len(sent) or (_is_full(refusal) and is_busy()):
                patience = Patience(seconds)
                await asyncio.sleep(next(pauses))
            else:
                note_retry(_refusal_in(refusal) or refusal)
                if not await patience.pause():
                    raise refusal
            await patiently(self._buyer.link.refresh, seconds)

    async def come_to_rest(self) -> None:
        if self._posts:
            try:
                await asyncio.wait(self._posts, timeout=LAST_POST_SECS)
            finally:
                for post in self._posts:
                    post.cancel()

    async def _draft(self, line: Line, provider: int, tariff: Tariff) -> Draft | None:
        settings = self._buyer.settings
        if (draft := self._state.draft(line.key)) is None:
            request = self._sheet.request(line)
            try:
                draft = await patiently(
                    lambda: self._buyer.client.prepare(
                        line.model,
                        request.call.input,
                        custom_id=request.custom_id,
                        units_out=line.units_out,
                        provider=provider,
                    ),
                    settings.patience,
                )
            except NoProvider:
                return None
            except InvalidInput as error:
                code = "model_not_found" if isinstance(error, UnknownModel) else "invalid_request"
                self._skip(line, Problem(code, str(error)))
                return None
            if not tariff.admits(draft.order):
                return None
            self._state.record(line.key, draft)
        self._sheet.move(line, "under_way")
        # At the fees that the cost was worked out with. If they have risen, the post is refused.
        return replace(draft, fees=tariff.fees, prepaid=settings.prepaid)

    async def _post(self, draft: Draft) -> PieceworkError | None:
        expires_at = self._buyer.link.now() + default_lifetime(draft.order.sla_secs)
        draft = replace(draft, order=replace(draft.order, expires_at=expires_at))
        try:
            await self._buyer.client.post(draft, fees_may_rise=False)
        except PieceworkError as error:
            return error
        return None


def _refusal_in(error: PieceworkError) -> NodeError | None:
    cause = error.__cause__ if isinstance(error, SubmissionUnknown) else error
    return cause if isinstance(cause, NodeError) else None


def _is_full(error: PieceworkError) -> bool:
    refusal = _refusal_in(error)
    return refusal is not None and refusal.code in _FULL


def _may_pass(error: PieceworkError) -> bool:
    if (refusal := _refusal_in(error)) is None:
        return False
    clock_jumped = refusal.param == "expires_at"
    landed_and_not_yet_indexed = refusal.code == "DuplicateJob"
    return refusal.retryable or clock_jumped or landed_and_not_yet_indexed or _is_full(error)


def _fault_of_the_line(error: PieceworkError) -> Problem | None:
    if isinstance(error, InputTooLarge):
        return Problem("line_too_large", str(error))
    if isinstance(error, NodeError) and error.param in ("model_id", "sla_secs"):
        return Problem("invalid_request", str(error))
    return None
