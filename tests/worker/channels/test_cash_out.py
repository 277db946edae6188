"""A provider's status and cash-out, with its worker running or not."""

import asyncio
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from piecework import AsyncClient
from piecework.chain.settings import ChainSettings
from piecework.ops.cash_out import cash_out
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.worker.channels.store import CallTotals
from piecework.worker.earnings import Earnings
from piecework.worker.status import JobTotals, status_of
from tests.node.test_limits import burn, pending_transactions, tighten
from tests.support import eventually
from tests.support.commands import report
from tests.support.node import HOUR, Customer
from tests.worker.channels.hand_client import CHARGE, GAS_FEE, TOTAL

PAYEE = "0x" + "12" * 20
IN_WALLET = 5_000_000


@pytest.fixture
async def earnings(node, worker, chain):
    """The provider's, whose wallet has five tokens and no native currency."""
    token, operator = chain.contracts.usdc, worker.operator
    await chain.send(
        await chain.new_wallet(IN_WALLET, coin=True),
        token.call("transfer", operator.address, IN_WALLET),
    )
    await chain.set_coin(operator.address, 0)
    async with Earnings.open(node.deployment, operator, worker.folder) as opened:
        assert (await opened.holdings()).wallet == IN_WALLET
        yield opened


async def tokens(chain, holder):
    return await chain.contracts.usdc.read("balanceOf", holder)


async def cash(earnings, to=PAYEE):
    return await cash_out(earnings, to, ChainSettings())


async def status_of_a_deposit(node, wallet):
    owner = Customer(node, wallet)
    (answer,) = await owner.send_many([await owner.deposit_op(GAS_FEE)])
    return answer["status"]


async def test_the_status_is_the_same_with_the_worker_running_or_not(
    earnings, client, worker, node
):
    await client.call()
    async with AsyncClient(node.deployment) as buyer:
        await buyer.run("chat", "Hello", units_out=10)
    running = await status_of(earnings, 1)
    await worker.kill()
    stopped = await status_of(earnings, 1)

    assert (running.is_running, stopped.is_running) == (True, False)
    for status in (running, stopped):
        paid = status.holdings.wallet - IN_WALLET
        assert paid > 0
        assert status.jobs == JobTotals(0, 1, 0, 0, paid, is_partial=False)
        assert status.calls == CallTotals(1, CHARGE)
        assert status.holdings[:3] == (CHARGE, 0, 0)


async def test_a_cash_out_needs_no_budget_while_the_one_before_has_paid_its_fee(
    earnings, node, chain
):
    async def earn():
        payment = chain.contracts.usdc.call("transfer", operator.address, IN_WALLET)
        await chain.send(await chain.new_wallet(IN_WALLET, coin=True), payment)

    operator, treasury = earnings.node.wallet, chain.wallet("treasury").address
    await burn(node, node.settings.max_unpaid_gas)
    for _ in range(2):
        assert (await cash(earnings)).sent == IN_WALLET - GAS_FEE
        await earn()

    assert [await status_of_a_deposit(node, operator) for _ in range(2)] == [201, 429]
    async with AsyncClient(node.deployment, key=operator) as payer:
        await payer.withdraw("0.000001", to=treasury)
        await payer.withdraw(to=treasury)
    assert await status_of_a_deposit(node, operator) == 429


async def test_a_fee_below_its_gas_earns_no_further_deposit_past_the_budget(earnings, node, chain):
    operator = earnings.node.wallet
    await burn(node, node.settings.max_unpaid_gas)
    tighten(node, coin_price=Decimal(10**9))
    assert await status_of_a_deposit(node, operator) == 201
    async with AsyncClient(node.deployment, key=operator) as payer:
        await payer.withdraw(to=chain.wallet("treasury").address)
    assert await status_of_a_deposit(node, operator) == 429


async def test_a_deposit_that_lapses_in_its_block_uses_up_the_exemption(earnings, node, chain):
    operator = earnings.node.wallet
    await burn(node, node.settings.max_unpaid_gas)
    await chain.automine(False)
    lapsing = asyncio.create_task(status_of_a_deposit(node, operator))
    await eventually(lambda: pending_transactions(chain))
    await chain.advance(2 * HOUR)
    await chain.automine(True)
    assert await lapsing == 409
    assert await status_of_a_deposit(node, operator) == 429


async def test_a_deposit_within_the_budget_leaves_the_exemption_unused(earnings, node):
    operator = earnings.node.wallet
    assert await status_of_a_deposit(node, operator) == 201
    await burn(node, node.settings.max_unpaid_gas)
    assert [await status_of_a_deposit(node, operator) for _ in range(2)] == [201, 429]


async def test_the_status_shows_the_money_while_the_node_is_down(earnings, client, node):
    await client.call()
    await node.stop()
    status = await status_of(earnings, 1)
    assert (status.jobs, status.holdings) == (None, (CHARGE, 0, 0, IN_WALLET))


async def test_a_folder_from_before_calls_were_counted_keeps_its_vouchers(earnings, client, worker):
    await client.call()
    await worker.kill()
    with closing(sqlite3.connect(worker.folder / "channels.db")) as db:
        db.executescript("DROP TABLE calls; PRAGMA user_version = 2")
    status = await status_of(earnings, 1)
    assert (status.calls, status.holdings.unclaimed) == (CallTotals(), CHARGE)


@pytest.mark.parametrize("is_running", [True, False])
async def test_a_cash_out_claims_and_sends_all_for_one_gas_fee(
    earnings, client, worker, chain, is_running
):
    await client.call()
    if not is_running:
        await worker.kill()
    treasury = await chain.contracts.job_registry.read("treasury")
    before = await tokens(chain, treasury)

    done = await cash(earnings)
    assert await tokens(chain, PAYEE) == done.sent == IN_WALLET + CHARGE - GAS_FEE
    assert await tokens(chain, treasury) - before == GAS_FEE + TOTAL - CHARGE
    assert done.left == (0, 0, 0, 0)
    assert (await cash(earnings))[1:3] == (0, 0)


async def test_the_commands_find_the_workers_folder(earnings, client, worker, node):
    await client.call()
    (home := worker.folder.parent).joinpath("deployment.json").write_text(
        node.deployment.model_dump_json()
    )
    status = await asyncio.to_thread(report, "provider", "status", "--dir", home)
    assert (status["is_running"], status["holdings"]["unclaimed"]) == (True, CHARGE)
    done = await asyncio.to_thread(report, "provider", "cash-out", "--dir", home, "--to", PAYEE)
    assert done["sent"] == IN_WALLET + CHARGE - GAS_FEE


async def test_a_strangers_settle_strands_nothing(earnings, client, worker, chain):
    await client.call()
    await worker.kill()
    await earnings.node.connect()
    await earnings._claim(chain.contracts.channels, ChainSettings())
    config = client.channel.config
    await client.channel.send(
        chain.contracts.channels.escrow.call("settle", config.receiver, config.token)
    )
    assert (await earnings.holdings())[:2] == (0, CHARGE)
    assert (await cash(earnings)).sent == IN_WALLET + CHARGE - GAS_FEE


@pytest.mark.parametrize("withdrawals", [0, 1])
async def test_an_interrupted_cash_out_is_repeated_with_nothing_paid_twice(
    earnings, chain, monkeypatch, withdrawals
):
    withdraw, allowed = AsyncClient.withdraw, [None] * withdrawals

    async def until_interrupted(client, *args, **options):
        if not allowed:
            raise asyncio.CancelledError
        allowed.pop()
        return await withdraw(client, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):  # noqa: PT012
        patch.setattr(AsyncClient, "withdraw", until_interrupted)
        await cash(earnings)
    done = await cash(earnings)
    assert await tokens(chain, PAYEE) == IN_WALLET - GAS_FEE
    assert done.gas_fee + done.left.registry == GAS_FEE


async def test_the_channels_payout_address_is_the_default_and_keeps_their_earnings(
    earnings, worker, connect, channel, chain
):
    await worker.start(payout_address=PAYEE)
    await (await connect(channel)).call()
    await worker.kill()
    done = await cash(earnings, None)
    assert (done.to, done.channels_paid) == (PAYEE, CHARGE)
    assert await tokens(chain, PAYEE) == IN_WALLET + CHARGE - GAS_FEE


async def test_an_address_that_would_lose_the_tokens_moves_nothing(earnings, chain, channel):
    contracts = chain.contracts
    for to, reason in (
        (None, "--to ADDRESS"),
        ("0x1234", "an address"),
        (ZERO_ADDRESS, "are lost"),
        (contracts.usdc.address, "are lost"),
        (contracts.channels.escrow.address, "are lost"),
        (channel.config.receiver, "are lost"),
    ):
        with pytest.raises(InvalidInput, match=reason):
            await cash(earnings, to)
    assert await earnings.holdings() == (None, 0, 0, IN_WALLET)
