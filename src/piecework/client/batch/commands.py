"""Planning, running and cancelling a batch."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing
from os import PathLike
from pathlib import Path

from piecework.client.batch import output as outputs
from piecework.client.batch.buyer import Buyer, together
from piecework.client.batch.ordering import Orderer
from piecework.client.batch.plan import Planner
from piecework.client.batch.reports import (
    MAX_REPORTED,
    BatchCancellation,
    BatchPlan,
    BatchSummary,
    LineError,
    Problem,
)
from piecework.client.batch.sheet import Sheet
from piecework.client.batch.state import State, open_state, path_beside
from piecework.client.batch.stream import Stream
from piecework.client.batch.tally import Tally
from piecework.client.inputs import whole_number
from piecework.protocol.errors import InvalidInput, first_error

FileName = str | PathLike[str]

MAX_PREMIUM = 10_000


async def plan(
    buyer: Buyer, file: FileName, output: FileName | None, retry_failed: bool, premium: int
) -> BatchPlan:
    whole_number(premium, "premium", 0, MAX_PREMIUM)
    saved = None if output is None else path_beside(outputs.locate(_path(output), _path(file)))
    with _opened(buyer, saved if saved and saved.exists() else None) as state:
        sheet = Sheet(state)
        await sheet.read(_path(file), retry_failed=retry_failed)
        return await Planner(buyer, state, sheet).plan(premium)


async def run(
    buyer: Buyer,
    file: FileName,
    output: FileName,
    retry_failed: bool,
    premium: int,
    on_plan: Callable[[BatchPlan], None],
    on_progress: Callable[[BatchSummary], None],
) -> BatchSummary:
    whole_number(premium, "premium", 0, MAX_PREMIUM)
    output = outputs.locate(_path(output), _path(file))
    with _opened(buyer, path_beside(output)) as state:
        outputs.refuse_if_foreign(output, state)
        sheet = Sheet(state)
        planner = Planner(buyer, state, sheet)
        try:
            await sheet.read(_path(file), retry_failed=retry_failed)
            planned = await planner.plan(premium)
            on_plan(planned)
            await buyer.withdraw(state, planner.strays)
            await planner.refuse_unless_affordable()
        except asyncio.CancelledError:
            await buyer.withdraw(state, state.unended())
            raise

        tally = Tally(planned, state, sheet, on_progress)
        orderer = Orderer(buyer, state, sheet, tally.skip)
        try:
            await together(
                Stream(model, planner.tariffs.get(model), buyer, state, sheet, orderer, tally).run(
                    [(line, job) for line, job in planner.under_way if line.model == model]
                )
                for model in sheet.models()
            )
            summary = await _conclude(output, sheet, state, tally.cost, None)
        except (Exception, asyncio.CancelledError) as error:
            await orderer.come_to_rest()
            stopped = await buyer.withdraw(state, state.unended())
            on_progress(await _conclude(output, sheet, state, tally.cost, stopped))
            cause = first_error(error)
            raise cause from cause.__cause__
        on_progress(summary)
        return summary


async def cancel(buyer: Buyer, output: FileName) -> BatchCancellation:
    saved = path_beside(outputs.locate(_path(output)))
    if not saved.exists():
        raise InvalidInput(f"There is no {saved}. Name the output that the batch was run with.")
    with _opened(buyer, saved) as state:
        return await buyer.withdraw(state, state.unended())


async def _conclude(
    output: Path, sheet: Sheet, state: State, cost: int, stopped: BatchCancellation | None
) -> BatchSummary:
    counts, errors = Counter(completed=0, failed=0, unfinished=0), list[LineError]()
    miscounted = 0
    async with aclosing(outputs.write(output, sheet, state)) as outcomes:
        async for outcome in outcomes:
            if not isinstance(outcome, LineError):
                counts["completed"] += 1
                miscounted += outcome.miscount is not None
                continue
            is_final = Problem(outcome.code, outcome.message).is_final
            counts["failed" if is_final else "unfinished"] += 1
            if len(errors) < MAX_REPORTED:
                errors.append(outcome)
    return BatchSummary(
        counts.total(), **counts, cost=cost, errors=errors, miscounted=miscounted, stopped=stopped
    )


def _opened(buyer: Buyer, path: Path | None) -> AbstractContextManager[State]:
    return open_state(path, buyer.link.info, buyer.settings.wallet)


def _path(name: FileName) -> Path:
    return Path(name).expanduser()
