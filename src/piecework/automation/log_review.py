"""Says of each recent log why it has, or has not, run an automation with an `event`."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from piecework.automation.diagnosis import Diagnosis, LogReview, LogState
from piecework.automation.recent_logs import FoundLog, LogSearch
from piecework.automation.trial import Trial
from piecework.automation.verdicts import Action
from piecework.chain.errors import UnprovableBlock
from piecework.chain.proofs.blocks import fetch_receipts
from piecework.chain.proofs.window import proof_window
from piecework.chain.registries.event_trigger import EventTrigger
from piecework.chain.rpc.blocks import BlockHeader
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.costs import Prices, transaction_gas
from piecework.conditions import EventFilter
from piecework.keys.wallet import Wallet
from piecework.protocol.ids import ZERO_ADDRESS

NO_LOG = "it waits for a log"
USED = "it has run the automation"
NOT_FINAL = "its log is not final yet, so it may not be signed"
# Of logs that were used or are false, so many are listed, and of the others so many are proved.
MOST_LISTED, MOST_PROVED = 20, 8
# What mempools usually take, less a transaction's other fields.
LARGEST_CALL = 131_072 - 200
# Logs that need reads of their own, such as of a sender's balance.
_MOST_READS = 200
# About what a run executes without the job's own calls.
_LEAST_RUN_GAS = 119_000


@dataclass(repr=False)
class LogReviewer:
    """Reviews an automation's logs. `signer`, if it names one, attests those up to `final`."""

    rpc: Rpc
    trigger: EventTrigger
    head: BlockHeader
    event: EventFilter
    prices: Prices
    signer: Wallet | None = None
    final: int = -1

    async def diagnose(self, trial: Trial) -> tuple[Trial, Diagnosis]:
        """Return the trial and the diagnosis of the log that matters most, with all the reviews."""
        window = await proof_window(self.rpc, self.head)
        search = LogSearch(self.rpc, self.head, self.event)
        logs = await search.logs(2 * window, _since(trial, self.event))
        used = await search.used(self.trigger, trial.job.id, logs)

        reviews: list[LogReview] = []
        tried: list[tuple[Trial, Diagnosis]] = []
        for found, is_idle in await self._wanted(trial, logs, used):
            shown = trial.showing(found.log)
            if found in used:
                review = _review(found, LogState.USED, USED)
            elif is_idle:
                review = await self._false(shown, found)
            elif self.event.signer == ZERO_ADDRESS and self.head.number - found.log.block >= window:
                review = _review(found, LogState.EXPIRED, f"it is over {window:,} blocks old")
            elif len(tried) < MOST_PROVED:
                shown, diagnosis, review = await self._prove(shown, found)
                tried.append((shown, diagnosis))
            else:
                review = _review(found, LogState.WAITING, "earlier logs wait too")
            reviews.append(review)

        # A log that can run goes before one that fails, and else the oldest goes first.
        tried.sort(key=lambda each: (not each[1].runnable, not each[1].failure))
        if not tried:
            tried = [(trial, Diagnosis(False, NO_LOG, await trial.conditions()))]
        tried[0][1].logs = reviews[::-1]
        return tried[0]

    async def _wanted(
        self, trial: Trial, logs: list[FoundLog], used: set[FoundLog]
    ) -> list[tuple[FoundLog, bool]]:
        """Return the newest logs and any that ask for a run, each with whether it does not."""
        wanted: list[tuple[FoundLog, bool]] = []
        for age, found in enumerate(reversed(logs)):
            if trial.reads_made > _MOST_READS:
                break
            await asyncio.sleep(0)  # There may be thousands, and a node has other work.
            is_idle = found in used
            if not is_idle:
                verdict = await trial.showing(found.log).verdict()
                # Anyone can choose a log's values, so only a read that fails is the job's fault.
                is_idle = verdict.action is not Action.RUN and verdict.fault != "ReadFailed"
            if age < MOST_LISTED or not is_idle:
                wanted.append((found, is_idle))
        return wanted[::-1]

    async def _false(self, trial: Trial, found: FoundLog) -> LogReview:
        conditions = await trial.conditions()
        holds = any(each.holds for each in conditions if each.title != "stop_when")
        state, reason = (
            LogState.WAITING if holds else LogState.FALSE,
            (await trial.verdict()).reason,
        )
        return replace(_review(found, state, reason), conditions=conditions, asks_for_a_run=False)

    async def _prove(self, trial: Trial, found: FoundLog) -> tuple[Trial, Diagnosis, LogReview]:
        signer, is_proved = self.signer, self.event.signer == ZERO_ADDRESS
        if not is_proved and not (signer and signer.address == self.event.signer):
            reason = f"its log needs the signature of {self.event.signer}"
            return await self._unsent(trial, found, LogState.WAITING, reason)
        if not is_proved and found.log.block > self.final:
            reason = NOT_FINAL
            return await self._unsent(trial, found, LogState.WAITING, reason)

        block = await fetch_receipts(self.rpc, found.block_hash)
        log = next(
            (each for each in block.logs if each.index_in_block == found.index_in_block), None
        )
        try:
            if log is None:
                raise UnprovableBlock(block.number, "its receipts lack the log")
            if signer and not is_proved:
                carry = partial(self.trigger.run_attested, self.trigger.attest(signer, log), log)
            else:
                carry = partial(self.trigger.run, block, log)
            trial = trial.showing(found.log._replace(position=log.position.packed), carry)
            call = trial.call_for(await trial.verdict())
        except UnprovableBlock as error:
            return await self._unsent(trial, found, LogState.WAITING, str(error).rstrip("."))
        if len(call.data) > LARGEST_CALL:
            reason = f"its log's proof has {len(call.data):,} bytes, and a mempool takes 131,072"
            return await self._unsent(trial, found, LogState.TOO_LARGE, reason)

        diagnosis = await trial.diagnose()
        state = LogState.FAILING if diagnosis.failure else LogState.WAITING
        cost = self.prices.of_mined(transaction_gas(call.data, _LEAST_RUN_GAS), len(call.data))
        review, reward = (
            _review(found, state, diagnosis.reason),
            trial.definition.reward_at(trial.block.base_fee),
        )
        return trial, diagnosis, replace(review, gas_cost=cost, reward=reward)

    async def _unsent(
        self, trial: Trial, found: FoundLog, state: LogState, reason: str
    ) -> tuple[Trial, Diagnosis, LogReview]:
        diagnosis = Diagnosis(False, reason, await trial.conditions(), due=True)
        if (verdict := await trial.verdict()).fault:
            state = LogState.FAILING
            diagnosis.reason = diagnosis.failure = verdict.reason
        return trial, diagnosis, _review(found, state, diagnosis.reason)


def _since(trial: Trial, event: EventFilter) -> int:
    values = zip(trial.definition.variables, trial.job.variables, strict=False)
    return next((value for each, value in values if each.key == event.since_key), 0)


def _review(found: FoundLog, state: LogState, reason: str) -> LogReview:
    asks = state is not LogState.USED
    return LogReview(found.log, found.tx_hash, found.index_in_block, state, reason, asks)
