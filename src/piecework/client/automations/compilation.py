"""Compilation of a job against the chain: gather the facts, compile, and dry-run."""

from collections import Counter
from dataclasses import dataclass, field, replace

from piecework.automation.history import History
from piecework.automation.pausing import resume
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.next_block import next_block
from piecework.chain.tx.policy import Policy
from piecework.client.automations.carry_over import CarryOver
from piecework.client.automations.chain_checks import (
    require_chain,
    require_contracts,
    require_indexed_as_emitted,
)
from piecework.client.automations.compute_tasks import ComputeOrders
from piecework.client.automations.dry_run import CallsEstimate, DryRun
from piecework.client.automations.registry import AutomationRegistry
from piecework.client.automations.source_record import SourceRecord, with_record
from piecework.conditions import Compiled, Facts, compile_job, decode
from piecework.conditions.definition import Definition
from piecework.conditions.evaluator import Context
from piecework.conditions.job import NATIVE, Job
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import ZERO_ADDRESS, to_hex

# Stands in until the checker has been called, which takes a compiled job.
_ANY_SELECTOR = bytes(4)
_LOG_UPKEEP = (
    "`checkLog` gets stand-ins for the log's `index`, `txHash` and `blockHash`. They tell logs "
    "apart, but an upkeep that needs the real values cannot be run this way."
)


@dataclass(frozen=True)
class CheckedJob:
    """A compiled job, with the findings of its dry run."""

    compiled: Compiled
    definition: Definition
    calls: CallsEstimate
    warnings: tuple[str, ...]


def funded_so_far(history: History | None) -> Counter[str]:
    """Return what `fund` has moved since the creation, by token. Zero is the native currency."""
    funded = Counter[str]()
    for event in history.events if history else ():
        if event.name == "Funded":
            funded[event.args["token"]] += event.args["amount"]
    return funded


@dataclass(frozen=True)
class Compilation:
    registry: AutomationRegistry
    policy: Policy
    job: Job
    owner: str
    account: str
    orders: ComputeOrders = field(repr=False)
    history: History | None = None
    """The history of the automation that the job will replace."""

    async def run(self) -> CheckedJob:
        require_chain(self.job, self.registry.deployment.chain_id)
        job, facts, kept = self.job, await self._facts(), None
        notes: list[str] = []
        if self.history and facts.previous:
            kept = CarryOver(self.registry, self.history, facts.previous)
            facts = await kept.offsets(job, facts)
            job, notes = await kept.start(job)
            job, on_reward = kept.reward(job, _definition(job, _before_the_checker(facts)))
            notes += on_reward
        if job.resolver is not None:
            facts, guesses = await self._call_checker(job, facts, kept)
            notes += guesses
        dry_run = await self._dry_run(compile_job(job, facts), facts)
        notes += await dry_run.warnings()
        calls = await dry_run.calls()
        present = self.history.job.definition if self.history else b""
        await require_contracts(
            self.registry, job, self.account, present, calls_work=calls.measured
        )
        await require_indexed_as_emitted(self.registry, job)
        # The registry moves the funds first, and only the account's balances show that here.
        if dry_run.start_fault and not job.fund:
            raise job.place_of("vars").error(dry_run.start_fault)
        measured = replace(facts, estimate=calls.gas, idle=calls.idle)
        if kept:
            job = kept.gas(job, replace(_definition(job, facts), gas=measured.default_gas))

        compiled = compile_job(job, measured)
        timing = self.job.timing
        zone = timing.zone.key if timing.cron and timing.zone.key != "UTC" else ""
        record = SourceRecord(delay=timing.delay or 0, zone=zone, tasks=self.orders.fingerprints)
        compiled = replace(compiled, metadata=with_record(compiled.metadata, record, self.job))
        definition = decode(compiled.definition, compiled.metadata)
        notes += [*calls.failures, *await self._missing_tokens()]
        notes += [_LOG_UPKEEP] if job.event and job.resolver and job.resolver.upkeep else []
        notes += _gas_warnings(definition.gas, calls, is_default=job.gas is None)
        return CheckedJob(compiled, definition, calls, (*compiled.warnings, *notes))

    async def _call_checker(
        self, job: Job, facts: Facts, kept: CarryOver | None
    ) -> tuple[Facts, list[str]]:
        """Return the facts with what the resolver's checker returns, and a warning for a guess."""
        assert job.resolver is not None
        probe = compile_job(job, _before_the_checker(facts))
        off_chain, selector, sure = await (
            await self._dry_run(probe, facts, blank_log=True)
        ).resolver_facts()
        facts = replace(facts, resolver_off_chain=off_chain)
        if kept:
            facts = kept.resolver(decode(probe.definition, probe.metadata), facts)
        if job.resolver.selector or facts.resolver_selector or selector is None:
            return facts, []
        guess = (
            f"The checker says no today, with bytes that begin {to_hex(selector)}, so the "
            "automation may call only that function. If it is another, give `selector`."
        )
        return replace(facts, resolver_selector=selector), [] if sure else [guess]

    async def _facts(self) -> Facts:
        registry, present, token_decimals = self.registry, self.history and self.history.job, {}
        for fund in self.job.fund:
            if fund.token != NATIVE:
                try:
                    token_decimals[fund.token] = await registry.decimals_of(fund.token)
                except InvalidInput as error:
                    raise fund.amount.place.error(str(error)) from None
        return Facts(
            now=await next_block_time(registry.rpc),
            decimals=registry.decimals,
            token_decimals=token_decimals,
            usdc=registry.payment_token,
            job_registry=registry.contracts.job_registry.address,
            event_trigger=registry.deployment.contracts.event_trigger,
            orders=self.orders.sealed,
            previous=decode(resume(present.definition), present.metadata) if present else None,
        )

    async def _dry_run(
        self, compiled: Compiled, facts: Facts, *, blank_log: bool = False
    ) -> DryRun:
        rpc, present = self.registry.rpc, self.history and self.history.job
        block = await next_block(rpc, self.account, facts.now, self.policy)
        context = Context(
            facts.now, block.number, present.runs if present else 0, self.owner, self.account
        )
        definition = decode(compiled.definition, compiled.metadata)
        if blank_log and definition.event:
            context = context._replace(log=definition.event.blank_log(block.number, facts.now))
        totals = Counter(dict(compiled.funds) | {ZERO_ADDRESS: compiled.native})
        funds = totals - funded_so_far(self.history)
        dry_run = DryRun(rpc, block, definition, context, funds)
        keys = [variable.key for variable in facts.previous.variables] if facts.previous else []
        await dry_run.start(dict(zip(keys, present.variables if present else (), strict=False)))
        return dry_run

    async def _missing_tokens(self) -> list[str]:
        return [
            f"`sweep` names {token}, where there is no contract today."
            for token in self.job.sweep
            if token != NATIVE and not await self.registry.has_code(token)
        ]


def _before_the_checker(facts: Facts) -> Facts:
    return replace(facts, resolver_selector=_ANY_SELECTOR)


def _definition(job: Job, facts: Facts) -> Definition:
    compiled = compile_job(job, facts)
    return decode(compiled.definition, compiled.metadata)


def _gas_warnings(gas: int, calls: CallsEstimate, *, is_default: bool) -> list[str]:
    # A call needs more gas than it is charged for, since refunds come at the end.
    if calls.measured and calls.gas * 5 // 4 > gas:
        return [
            f"The calls use about {calls.gas:,} gas today and may use {gas:,}, so a run may fail "
            "or do part of its work. State a higher `gas`."
        ]
    if is_default and (calls.idle or not calls.measured):
        cause = "have no work to do" if calls.idle else "cannot be measured"
        return [
            f"The calls {cause} today, so their {gas:,} gas is a default and not an estimate. "
            "If a real run may need more, state `gas`."
        ]
    return []
