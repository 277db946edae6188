"""Any history of the channel contracts agrees with a model, and conserves the token."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import boa
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.channel_contracts.world import DELAY, DEPOSIT, FEE_BPS, MAX_AMOUNT, Config
from tests.contracts.evm import now, refused, warp
from tests.contracts.market import ALICE, BOB, FUNDS, GAS_FEE, NEW_KEY, OPERATOR, TREASURY

channels = st.integers(0, 1)
# Amounts are taken from the edge of what is allowed, which a plain random number never meets.
shortfalls = st.sampled_from([-1, 0, 1, DEPOSIT // 2])


@dataclass
class Channel:
    config: Config
    balance: int = 0
    claimed: int = 0
    pending: int = 0
    pending_since: int = 0
    nonce: int = 0
    deposits: int = 0
    closable_at: int = 0
    payer_spent: int = 0

    @property
    def free(self):
        return self.balance - self.claimed

    def give_back(self, asked):
        amount = min(asked, self.free)
        self.balance -= amount
        self.payer_spent -= amount
        self.pending = max(0, self.pending - amount)


def outcome(*checks):
    """Expects the reason of the first check that fails."""
    reason = next((reason for holds, reason in checks if not holds), None)
    return refused(reason) if reason else nullcontext()


class ChannelMachine(RuleBasedStateMachine):
    def __init__(self, world, seen):
        super().__init__()
        self.world, self.seen, self.undo = world, seen, ExitStack()
        self.undo.enter_context(boa.env.anchor())
        self.channels = [Channel(world.routed_config(payer=key.address)) for key in (ALICE, BOB)]
        self.operator, self.frozen = OPERATOR, False
        self.gas_fees_paid = self.gas_fees_owed = self.settled = self.fees = 0
        self.deposit(0, DEPOSIT, sponsored=False)
        self.deposit(1, DEPOSIT, sponsored=True)

    def teardown(self):
        self.undo.close()

    @rule(index=channels, amount=st.sampled_from([1, DEPOSIT]), sponsored=st.booleans())
    def deposit(self, index, amount, sponsored):
        world, channel = self.world, self.channels[index]
        with outcome((not channel.closable_at, "CloseAlreadyRequested")):
            if sponsored:
                line = world.sponsor_line(channel.config, amount, key=self.operator)
                world.router.sponsorDeposit(*line)
                self.gas_fees_owed += GAS_FEE
            else:
                world.open(channel.config, amount)
                self.gas_fees_paid += GAS_FEE
                channel.payer_spent += GAS_FEE
            channel.balance += amount
            channel.payer_spent += amount
            channel.deposits += 1

    @rule(index=channels, short=shortfalls)
    def claim(self, index, short):
        channel = self.channels[index]
        total = max(0, channel.balance - short)
        with outcome((total <= channel.balance, "ClaimExceedsBalance")):
            self.world.earn(channel.config, total, self.operator)
            channel.claimed = max(channel.claimed, total)

    @rule(index=channels, short=shortfalls)
    def refund(self, index, short):
        channel = self.channels[index]
        amount = max(0, channel.free - short)
        line = self.world.refund_line(channel.config, amount, channel.nonce, self.operator)
        with outcome((amount, "ZeroRefund")):
            self.world.escrow.refundWithSignature(*line)
            channel.nonce += 1
            channel.give_back(amount)

    @rule(index=channels, short=shortfalls)
    def withdraw(self, index, short):
        escrow, channel = self.world.escrow, self.channels[index]
        if channel.pending:
            with outcome((now() >= channel.pending_since + DELAY, "WithdrawDelayNotElapsed")):
                escrow.finalizeWithdraw(channel.config, sender=channel.config.payer)
                channel.give_back(channel.pending)
                channel.pending = 0
                self.seen.add("a withdrawal")
            return
        amount = max(0, channel.free - short)
        fits = (amount <= channel.free, "WithdrawAmountExceedsAvailable")
        with outcome((amount, "NothingToWithdraw"), fits):
            escrow.initiateWithdraw(channel.config, amount, sender=channel.config.payer)
            channel.pending, channel.pending_since = amount, now()

    @rule(index=channels)
    def close(self, index):
        world, channel = self.world, self.channels[index]
        if not channel.closable_at:
            world.router.requestClose(*world.close_line(channel.config))
            channel.closable_at = now() + DELAY
        with outcome((now() >= channel.closable_at, "CloseDelayNotElapsed")):
            world.payout.close(channel.config)
            channel.nonce += 1
            channel.give_back(MAX_AMOUNT)
            self.seen.add("a close")

    @rule()
    def pay_out(self):
        self.world.payout.payOut()
        earned = sum(channel.claimed for channel in self.channels) - self.settled
        gas_fees = min(earned, self.gas_fees_owed)
        self.fees += gas_fees + (earned - gas_fees) * FEE_BPS // (10_000 + FEE_BPS)
        self.gas_fees_owed -= gas_fees
        self.settled += earned
        if earned > gas_fees:
            self.seen.add("a payout")

    @rule(seconds=st.sampled_from([DELAY - 1, DELAY]))
    def wait(self, seconds):
        warp(now() + seconds)

    @rule(rotate=st.booleans())
    def change_the_operator(self, rotate):
        if rotate:
            self.operator = NEW_KEY if self.operator is OPERATOR else OPERATOR
            self.world.rotate(self.operator)
            return
        self.frozen = not self.frozen
        for key in (OPERATOR, NEW_KEY):
            self.world.token["blacklist" if self.frozen else "unBlacklist"](key.address)

    @invariant()
    def each_channel_is_as_the_model_has_it(self):
        ids = [self.world.id(channel.config) for channel in self.channels]
        for each, state in zip(self.channels, self.world.router.channelStates(ids), strict=True):
            withdrawal = (each.pending, each.pending_since if each.pending else 0)
            rest = (each.nonce, each.deposits, each.closable_at)
            assert state == (each.balance, each.claimed, *withdrawal, *rest)
            assert self.world.tokens(each.config.payer) == FUNDS - each.payer_spent

    @invariant()
    def every_token_is_with_whom_it_belongs(self):
        world, tokens = self.world, self.world.tokens
        escrowed = sum(channel.balance for channel in self.channels) - self.settled
        held = world.payout.heldForProvider()
        assert [*map(tokens, (world.escrow, world.payout))] == [escrowed, held]
        assert tokens(TREASURY) == self.gas_fees_paid + self.fees
        assert tokens(OPERATOR) + tokens(NEW_KEY) + held == self.settled - self.fees
        spent = sum(channel.payer_spent for channel in self.channels)
        assert spent == escrowed + self.settled + self.gas_fees_paid


def test_no_history_breaks_the_invariants(world):
    seen = set()
    run_state_machine_as_test(
        lambda: ChannelMachine(world, seen),
        settings=settings(
            max_examples=8,
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert seen >= {"a withdrawal", "a close", "a payout"}
