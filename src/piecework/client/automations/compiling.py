"""A job, compiled with what only the chain and the node can say."""

from dataclasses import dataclass, field, replace

from piecework.chain.automations.state import Automation
from piecework.chain.blocks import get_header
from piecework.chain.clock import next_block_time
from piecework.client.automations.registry import Registry
from piecework.client.automations.rehearsal import Rehearsal
from piecework.client.orders import Draft, default_lifetime
from piecework.conditions import Compiled, Facts, SealedOrder, compile_job, decode
from piecework.conditions.definition import Definition
from piecework.conditions.evaluator import Context
from piecework.conditions.job import NATIVE, Job
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import ZERO_ADDRESS, cid_of, to_hex

# Stands in until the checker has been asked, which takes a compiled job.
_ANY_SELECTOR = bytes(4)


@dataclass(frozen=True)
class Rehearsed:
    compiled: Compiled
    definition: Definition
    gas_today: int
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Compiling:
    registry: Registry
    job: Job
    owner: str
    account: str
    tasks: tuple[Draft, ...] = field(repr=False)
    present: Automation | None = None
    """The automation that the job will replace."""

    async def run(self) -> Rehearsed:
        job, facts = self.job, await self._facts()
        guesses = []
        if job.resolver is not None:
            probe = compile_job(job, replace(facts, resolver_selector=_ANY_SELECTOR))
            off_chain, selector, sure = await (await self._rehearsal(probe, facts)).resolver_facts()
            facts = replace(facts, resolver_off_chain=off_chain, resolver_selector=selector)
            if selector and not (sure or job.resolver.selector):
                guesses.append(
                    f"The checker says no today, with bytes that begin {to_hex(selector)}, so the "
                    "automation may call only that function. If it is another, give `selector`."
                )
        rehearsal = await self._rehearsal(compile_job(job, facts), facts)
        # The registry moves the funds first, and only the account's balances show that here.
        if rehearsal.start_fault and not job.fund:
            raise job.place_of("vars").error(rehearsal.start_fault)
        gas_today = await rehearsal.gas()
        compiled = compile_job(job, replace(facts, estimate=gas_today))
        warnings = [*compiled.warnings, *guesses, *await rehearsal.warnings()]
        warnings += await self._missing_tokens()
        definition = decode(compiled.definition, compiled.metadata)
        return Rehearsed(compiled, definition, gas_today, tuple(warnings))

    async def _facts(self) -> Facts:
        registry, present, token_decimals = self.registry, self.present, {}
        for fund in self.job.fund:
            if fund.token != NATIVE:
                try:
                    token_decimals[fund.token] = await registry.decimals_of(fund.token)
                except InvalidInput as error:
                    raise fund.amount.place.error(str(error)) from None
        orders = [
            SealedOrder(
                order=task.order,
                task_cid=cid_of(task.container),
                max_escrow=task.escrow,
                lifetime=compute.options.get("expires_in", default_lifetime(task.order.sla_secs)),
            )
            for compute, task in zip(self.job.computes, self.tasks, strict=True)
        ]
        return Facts(
            now=await next_block_time(registry.rpc),
            decimals=registry.decimals,
            token_decimals=token_decimals,
            usdc=registry.payment_token,
            job_registry=registry.contracts.job_registry.address,
            orders=orders,
            previous=decode(present.definition, present.metadata) if present else None,
        )

    async def _rehearsal(self, compiled: Compiled, facts: Facts) -> Rehearsal:
        rpc, present = self.registry.rpc, self.present
        block = (await get_header(rpc)).number + 1
        context = Context(
            facts.now, block, present.runs if present else 0, self.owner, self.account
        )
        funding = () if present else (*compiled.funds, (ZERO_ADDRESS, compiled.native))
        funds = {token: amount for token, amount in funding if amount}
        rehearsal = Rehearsal(rpc, decode(compiled.definition, compiled.metadata), context, funds)
        keys = [variable.key for variable in facts.previous.variables] if facts.previous else []
        await rehearsal.start(dict(zip(keys, present.variables if present else (), strict=False)))
        return rehearsal

    async def _missing_tokens(self) -> list[str]:
        return [
            f"`sweep` names {token}, where there is no contract today."
            for token in self.job.sweep
            if token != NATIVE and not await self.registry.has_code(token)
        ]
