"""Event jobs through the real companion. Each attempt holds the local evaluator to the chain."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from piecework import InvalidInput, JobFileError
from piecework.automation import lines
from piecework.automation.history import load
from piecework.automation.reads import LensReader
from piecework.automation.verdicts import Action, Verdict
from piecework.chain.abi.calls import Call
from piecework.chain.errors import Reverted
from piecework.chain.proofs.blocks import fetch_receipts
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.next_block import next_block
from piecework.chain.tx.policy import Policy
from piecework.client.automations import plan_sender
from piecework.conditions import (
    Context,
    Evaluator,
    EventLog,
    Fault,
    Missing,
    decode,
    decode_resolver_result,
    encode_call,
)
from piecework.protocol.ids import ZERO_ADDRESS, from_hex, keccak, to_hex
from tests.client.automations.world import ALICE, BOB, DAY, STAND_INS, USDC, calling, template
from tests.support.contracts import deploy
from tests.support.solidity import deploy_solidity

TRANSFER = "Transfer(address indexed from, address indexed to, uint256 value)"


class Runner:
    def __init__(self, chain):
        self.chain, self.wallet = chain, chain.wallet("keeper")

    async def latest(self):
        """The receipts of the newest block."""
        block = await self.chain.rpc.call("eth_getBlockByNumber", "latest", False)
        return await fetch_receipts(self.chain.rpc, block["hash"])

    async def attempt(self, automation, receipts, wallet=None):
        """Run the job on the block's last log. Returns None, or the error that refused it."""
        chain, wallet, log = self.chain, wallet or self.wallet, receipts.logs[-1]
        job = (await load(chain.rpc, chain.deployment, automation.id)).job
        definition, trigger = decode(job.definition, job.metadata), chain.contracts.event_trigger
        place = (log.position.block, log.time, log.position.packed)
        shown = EventLog(log.emitter, log.topics, log.data, *place)
        block = await next_block(
            chain.rpc, wallet.address, now := await next_block_time(chain.rpc), Policy()
        )
        seen = (job.runs, job.owner, job.account, job.variables)
        context = Context(now, block.number, *seen, shown._replace(keeper=wallet.address))
        expected, data, variables = await self._locally(definition, context, block)

        verdict = Verdict(Action.RUN, resolver_data=data if definition.off_chain else None)
        line = lines.call_for(chain.contracts.automation_registry, job, verdict, {})
        call = trigger.run(receipts, log, line)
        if definition.event.signer != ZERO_ADDRESS:
            call = trigger.run_attested(trigger.attest(self.wallet, log), log, line)
        if expected:
            with pytest.raises(Reverted) as refused:
                await block.call(call)
            assert refused.value.name == expected
            return expected
        await chain.send(wallet, call)
        after = (await load(chain.rpc, chain.deployment, automation.id)).job
        assert list(after.variables)[: len(variables)] == variables
        return None

    async def _locally(self, definition, context, block):
        interpreter = await self.chain.contracts.automation_registry.read("interpreter")
        results = {}
        run = Evaluator(definition, context, results)
        while True:
            try:
                if run.choose() is None:
                    return "ConditionFalse", None, None
                data = await self._check(run.resolver_check()) if definition.resolver else b""
                return "ConditionFalse" if data is None else None, data, run.outcome(True)[0]
            except Fault as fault:
                return fault.name, None, None
            except Missing as missing:
                read = await LensReader(block, interpreter).read([missing.request])
                results[missing.request] = read[missing.request].data

    async def _check(self, request):
        call = {"from": ZERO_ADDRESS, "to": request.target, "data": to_hex(request.data)}
        return decode_resolver_result(
            from_hex(await self.chain.rpc.call("eth_call", call, "latest"))
        )


@pytest.fixture
def runner(chain):
    return Runner(chain)


@pytest.fixture
def deposit(world, runner):
    async def make(to, amount):
        await world.mint(to, amount)
        return await runner.latest()

    return make


def on_transfers(world, counter, **keys):
    event = {"address": world.usdc.address, "signature": TRANSFER}
    return calling(counter, **{"event": event, "runs": 9} | keys)


async def test_each_large_deposit_is_forwarded_once(world, chain, owner, runner, deposit, reports):
    values = {"token": world.usdc, "to": ALICE, "at_least": "10000e6"}
    job = await owner.create(template("forward-deposit", **values))
    assert not [report for report in reports if "Today" in report]
    amounts = (10_000 * USDC - 1, 10_000 * USDC, 25_000 * USDC)
    small, least, large = [await deposit(job.account, amount) for amount in amounts]
    elsewhere = await deposit(BOB, 25_000 * USDC)

    outcomes = [await runner.attempt(job, each) for each in (large, small, elsewhere, least)]

    assert outcomes == [None, "ConditionFalse", "ConditionFalse", None]
    assert await world.tokens_of(ALICE) == 35_000 * USDC
    assert await chain.contracts.event_trigger.used(job.id, large.logs[-1].position)


@pytest.mark.parametrize("attested", [False, True], ids=["proved", "attested"])
async def test_a_queued_proposal_is_executed_after_its_timelock(chain, owner, runner, attested):
    source, counter = STAND_INS / "Dao.sol", await deploy(chain, "Counter")
    admin = chain.wallet("curation").address
    lock = await deploy_solidity(chain, source, "TimelockController", 2 * DAY, [], [], admin)
    dao = await deploy_solidity(chain, source, "Dao", lock.address)
    for role in (b"PROPOSER_ROLE", b"EXECUTOR_ROLE", b"CANCELLER_ROLE"):
        await lock.send("grantRole", keccak(role), dao.address)
    signer = runner.wallet.address if attested else "none"
    job = await owner.create(template("execute-proposal", governor=dao, signer=signer))
    proposal = [counter.address], [0], [counter.call("increment").data]
    await dao.send("propose", *proposal, "count")
    await chain.advance(10)
    queue = "queue(address[],uint256[],bytes[],bytes32)"
    await chain.curate(Call(dao.address, encode_call(queue, [*proposal, keccak(b"count")])))
    queued = await runner.latest()

    assert await runner.attempt(job, queued) == "ConditionFalse"
    await chain.advance(2 * DAY)
    assert await runner.attempt(job, queued) is None
    assert await counter.read("count") == 1


async def test_only_new_logs_of_the_event_from_its_keepers_run_a_job(
    world, chain, owner, runner, deposit
):
    counter, old = await deploy(chain, "Counter"), await deposit(ALICE, 1)
    state = {
        "left": {"start": 5, "on_success": "left - event.value"},
        "seen": {"start": 0, "on_success": "log.block * 10**12 + log.time"},
        "last": {"start": "owner", "on_success": "event.from"},
    }
    keepers = [BOB, runner.wallet.address]
    job = await owner.create(on_transfers(world, counter, vars=state, keepers=keepers))
    too_much, fitting = await deposit(ALICE, 6), await deposit(ALICE, 5)
    await chain.curate(world.usdc.call("approve", ALICE, 1))
    approval = await runner.latest()

    assert await runner.attempt(job, old) == "ConditionFalse"
    assert await runner.attempt(job, approval) == "ReadFailed"
    assert await runner.attempt(job, too_much) == "Overflow"
    assert await runner.attempt(job, fitting, chain.wallet("curation")) == "ConditionFalse"
    state = (await load(chain.rpc, chain.deployment, job.id)).job
    with pytest.raises(Reverted, match="ReadFailed"):
        await chain.send(
            runner.wallet, world.registry.call("execute", job.id, 1, state.definition, 0, b"")
        )
    assert await runner.attempt(job, fitting) is None
    assert await counter.read("count") == 1


@pytest.mark.parametrize("attested", [False, True], ids=["proved", "attested"])
async def test_an_estimate_counts_what_shows_the_log(
    world, chain, owner, runner, deposit, attested
):
    keys = on_transfers(world, await deploy(chain, "Counter"), when="event.value > 0")
    keys["event"] |= {"signer": runner.wallet.address} if attested else {}
    job = await owner.create(keys)
    estimate = await owner.estimate(keys, coin_price="1000")
    await runner.attempt(job, await deposit(ALICE, 1))

    (run,) = (await load(chain.rpc, chain.deployment, job.id)).runs
    receipt = await chain.rpc.call("eth_getTransactionReceipt", run.tx_hash)
    cost = int(receipt["gasUsed"], 16) * int(receipt["effectiveGasPrice"], 16) // 10**9
    assert 0.8 < estimate.run_cost / cost < 1.3
    assert estimate.suggested_escrow == 9 * estimate.suggested_reward.max


async def test_creating_outlasts_the_second_where_the_next_blocks_time_is_a_guess(
    world, chain, owner, monkeypatch
):
    counter, second = await deploy(chain, "Counter"), await chain.now() + 100
    clock = [second + 1, second + 0.9, second + 0.2]

    async def header(rpc, block=None):
        return SimpleNamespace(timestamp=second, base_fee=0)

    async def guess(rpc):
        return second + 1

    monkeypatch.setattr(plan_sender, "time", SimpleNamespace(time=clock.pop))
    monkeypatch.setattr(plan_sender, "get_header", header)
    monkeypatch.setattr(plan_sender, "next_block_time", guess)
    await owner.create(on_transfers(world, counter))
    assert not clock


async def test_an_update_keeps_earlier_logs_unless_it_changes_the_event(
    world, chain, owner, runner, deposit
):
    counter = await deploy(chain, "Counter")
    job = await owner.create(on_transfers(world, counter, when="event.value > 9"))
    first, second = await deposit(ALICE, 1), await deposit(ALICE, 1)

    await owner.update(job.id, changed := on_transfers(world, counter))
    assert (await owner.plan_update(job.id, changed)).calls == ()
    assert await runner.attempt(job, first) is None
    changed["event"]["signer"] = runner.wallet.address
    await owner.update(job.id, changed)
    assert await runner.attempt(job, second) == "ConditionFalse"
    assert await runner.attempt(job, await deposit(ALICE, 1)) is None


async def test_only_a_paused_job_can_be_given_an_event(world, chain, owner, runner, deposit):
    counter = await deploy(chain, "Counter")
    job = await owner.create(calling(counter))
    with pytest.raises(InvalidInput, match=f"automation pause {job.id}"):
        await owner.update(job.id, on_transfers(world, counter))

    await owner.pause(job.id)
    await owner.update(job.id, on_transfers(world, counter))
    await owner.resume(job.id)
    assert await runner.attempt(job, await deposit(ALICE, 1)) is None


@pytest.mark.parametrize("blocks_ahead", [0, 1_000])
async def test_a_job_is_given_no_event_while_a_log_to_come_is_marked_as_used(
    world, chain, owner, runner, deposit, blocks_ahead
):
    counter, trigger = await deploy(chain, "Counter"), chain.contracts.event_trigger
    job = await owner.create(calling(counter, runs=9, when="block > 0"))
    log = (await deposit(ALICE, 1)).logs[-1]
    log = replace(log, position=log.position._replace(block=log.position.block + blocks_ahead))
    state = (await load(chain.rpc, chain.deployment, job.id)).job
    line = lines.call_for(world.registry, state, Verdict(Action.RUN), {})
    call = trigger.run_attested(trigger.attest(runner.wallet, log), log, line)
    await chain.send(runner.wallet, call)
    await owner.pause(job.id)

    if blocks_ahead:
        with pytest.raises(InvalidInput, match=f"marked a log of block {log.position.block:,}"):
            await owner.update(job.id, on_transfers(world, counter))
    else:
        assert (await owner.update(job.id, on_transfers(world, counter))).transactions


@pytest.mark.parametrize("only_simulated", [False, True])
async def test_a_log_upkeep_gets_the_log_and_decides(
    world, chain, owner, runner, deposit, only_simulated
):
    upkeep = await world.stand_in("LogUpkeep", only_simulated)
    keys = on_transfers(world, upkeep, calls=None, gas=300_000)
    keys["upkeep"] = {"target": upkeep.address, "check_data": {"encode": "uint256", "args": 7}}
    if only_simulated:
        with pytest.raises(JobFileError, match="`keepers`"):
            await owner.create(keys)
    job = await owner.create(keys | {"keepers": runner.wallet.address})
    small, large = await deposit(ALICE, 6), await deposit(ALICE, 7)

    assert only_simulated or await runner.attempt(job, small) == "ConditionFalse"
    assert await runner.attempt(job, large, chain.wallet("curation")) == "ConditionFalse"
    assert await runner.attempt(job, large) is None
    log = large.logs[-1]
    name = (log.position.block << 32, log.position.log_index)
    words = (*name, log.time, log.position.block, int(log.emitter, 16), int(ALICE, 16), 7)
    assert await upkeep.read("last") == b"".join(word.to_bytes(32) for word in words)


async def test_a_file_for_other_contracts_is_refused_before_anything_is_sent(world, chain, owner):
    counter = await deploy(chain, "Counter")
    await world.mint(ALICE, 1)
    read = {"read": BOB, "function": "count()(uint256)"}
    unindexed = {"address": world.usdc.address, "signature": TRANSFER.replace(" indexed", "")}
    head = await chain.head()
    for keys, cause in [
        ({"chain": "base"}, r"chain: The job is for base \(8453\).* on dev \(31337\)"),
        (
            {"calls": [{"to": BOB, "function": "f()"}]},
            rf"calls\[0\]: There is no contract at {BOB}",
        ),
        ({"vars": {"count": read}, "when": "count > 0"}, "vars.count: There is no contract"),
        ({"event": {"address": BOB, "signature": TRANSFER}}, "event: There is no contract"),
        ({"calls": None, "gas": 1, "upkeep": {"target": BOB}}, "upkeep: There is no contract"),
        ({"event": unindexed}, "has 2 indexed parameters, and the signature marks 0"),
    ]:
        with pytest.raises(JobFileError, match=cause):
            await owner.create(calling(counter, **keys))
    assert await chain.head() == head


async def test_an_address_without_code_is_accepted_where_that_can_be_meant(chain, owner):
    counter = await deploy(chain, "Counter")
    identity = {"read": f"0x{4:040x}", "function": "echo(uint256)(bytes4)", "args": 1}
    paying = calling(counter, calls=[{"to": BOB, "value": 1}], vars={"echo": identity})
    await owner.estimate(paying | {"chain": "dev"})

    waiting = calling(counter, calls=[{"to": BOB, "function": "f()"}])
    job = await owner.create(waiting | {"undeployed": BOB})
    assert (await owner.update(job.id, waiting | {"name": "kept"})).name == "kept"


async def test_an_abi_file_is_found_beside_the_job_file(chain, cli, tmp_path):
    counter, folder = await deploy(chain, "Counter"), tmp_path / "jobs"
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(calling(counter, errors="Counter.abi")))
    assert "line 1, errors: There is no file" in await cli.error(
        "automation", "create", folder / "job.json"
    )

    (folder / "Counter.abi").write_text(json.dumps(["error Late(uint256 by)"]))
    await cli.json("automation", "create", folder / "job.json")
    job = (await load(chain.rpc, chain.deployment, 1)).job
    assert decode(job.definition, job.metadata).metadata.errors == ("Late(uint256 by)",)


async def test_a_named_error_is_decoded_before_and_after_a_run(chain, owner, keeper):
    late = "0x" + "5e" * 20
    data = encode_call("Late(uint256)", [7])
    # Reverts with the 36 bytes that follow the code.
    await chain.rpc.call("anvil_setCode", late, "0x6024600a5f3960245ffd" + data.hex())
    calls = [{"to": late, "function": "f()"}]
    keys = {"duration": "1d", "reward": "0.05", "calls": calls, "on_failure": "fail"}

    job = await owner.create(keys | {"errors": "Late(uint256 by)"})

    assert "the error Late(by=7)" in job.warnings[0]
    assert "the error Late(by=7)" in (await owner.check(job.id)).failure
    assert (await keeper.execute(job.id)).history[0].reason == "the error Late(by=7)"
