"""Waiting for an automation's state: after a transaction, or until a keeper has acted."""

import asyncio
from contextlib import suppress
from functools import reduce

from piecework.automation.history import History
from piecework.automation.state import fold, id_in
from piecework.chain.rpc.clock import next_block_time
from piecework.client.automations.errors import AutomationError, AutomationTimeout
from piecework.client.automations.plan_sender import Sent
from piecework.client.automations.planner import history_of
from piecework.client.automations.registry import AutomationRegistry
from piecework.client.automations.views import Automation, view_of
from piecework.client.retries import retry_deadline, retry_transient
from piecework.protocol.errors import PieceworkError
from piecework.runtime.retry import Backoff


def as_created(sent: Sent) -> Automation:
    """Return a new automation from its receipt alone, so that no outage can hide its id."""
    events = [event for event in sent.events if id_in(event) == sent.automation_id]
    job = reduce(fold, events[1:], fold(None, events[0]))
    return view_of(History(job, [], events), job.created_at)


async def after(registry: AutomationRegistry, sent: Sent, seconds: float) -> Automation:
    """Return the automation once its logs show `sent`. They may lag behind the receipt."""
    automation_id, tx_hash, deadline = (
        sent.automation_id,
        sent.transactions[-1],
        retry_deadline(seconds),
    )
    assert automation_id is not None
    while True:
        with suppress(PieceworkError):
            history = await history_of(registry, automation_id)
            if any(event.tx_hash == tx_hash for event in history.events):
                return view_of(history, await next_block_time(registry.rpc))
        if not await deadline.sleep():
            raise AutomationError(
                automation_id,
                f"The transaction {tx_hash} succeeded, but the RPC endpoint does not give its "
                f"logs. Look at `piecework automation show {automation_id}` later.",
            )


async def wait(
    registry: AutomationRegistry,
    automation_id: int,
    runs: int | None,
    timeout: float | None,
    seconds: float,
) -> Automation:
    async def look() -> Automation | None:
        """Return the automation if the wait is over. Logs are read only once its row says so."""
        row, now = await registry.row(automation_id), await next_block_time(registry.rpc)
        if row.ended or now > row.expires_at or (runs is not None and row.runs >= runs):
            view = view_of(await history_of(registry, automation_id), now)
            if view.ended or (runs is not None and view.runs >= runs):
                return view
        return None

    pauses = Backoff(0.02, 1.0).delays()
    try:
        async with asyncio.timeout(timeout):
            while True:
                if view := await retry_transient(look, seconds):
                    return view
                await asyncio.sleep(next(pauses))
    except TimeoutError:
        raise AutomationTimeout(
            automation_id,
            f"Automation {automation_id} is still pending after {timeout:g} s, and goes on. "
            f"`piecework automation check {automation_id}` says what it waits for.",
        ) from None
