"""Deposits with their gas fee, and the exit that needs neither the provider nor native currency."""

import pytest

from tests.channel_contracts.world import DELAY, DEPOSIT, FEE_BPS, SESSION, Deposit, names
from tests.contracts.evm import ZERO, now, refused, selector, warp
from tests.contracts.market import ALICE, BOB, FUNDS, GAS_FEE, OPERATOR, RIVAL, STRANGER, TREASURY
from tests.contracts.signing import SPOILERS


def signed(world, config, gas_fee=GAS_FEE):
    world.open(config, gas_fee=gas_fee)


def approved(world, config, gas_fee=GAS_FEE):
    world.token.approve(world.router.address, DEPOSIT + gas_fee, sender=config.payer)
    world.router.deposit(Deposit(1, FEE_BPS, config, DEPOSIT, gas_fee), sender=config.payer)


def sponsored(world, config, gas_fee=GAS_FEE):
    world.router.sponsorDeposit(*world.sponsor_line(config, gas_fee=gas_fee))


each_way = pytest.mark.parametrize("deposit", [signed, approved, sponsored])


@each_way
def test_a_deposit_funds_the_channel_and_pays_or_owes_one_gas_fee(world, router, deposit):
    config = world.routed_config()
    at = {"channelId": world.id(config), "payer": ALICE.address, "payerAuthorizer": SESSION.address}
    funded = ("ChannelFunded", at | {"deposit": (1, FEE_BPS, config, DEPOSIT, GAS_FEE)})
    created = {"providerId": 1, "feeBps": FEE_BPS, "payout": config.receiver}
    deposit(world, config)
    assert router.logs == [("PayoutCreated", created), funded]
    deposit(world, config)
    assert router.logs == [funded]

    owed = 2 * GAS_FEE * (deposit is sponsored)
    paid = 2 * GAS_FEE - owed
    assert (world.state(config), router.deposits(at["channelId"])) == ((2 * DEPOSIT, 0), 2)
    assert [*map(world.tokens, (ALICE, TREASURY, router))] == [FUNDS - 2 * DEPOSIT - paid, paid, 0]
    assert world.payout.gasFeesOwed() == owed


@each_way
def test_a_deposit_must_be_for_a_channel_of_this_market(world, deposit):
    rivals = world.domains.payout_of(2, FEE_BPS)
    for reason, changes in (
        ("WrongReceiver", {"receiver": OPERATOR.address}),
        ("WrongReceiver", {"receiverAuthorizer": OPERATOR.address}),
        ("WrongReceiver", {"receiver": rivals, "receiverAuthorizer": rivals}),
        ("WrongToken", {"token": STRANGER.address}),
        ("NoPayerAuthorizer", {"payerAuthorizer": ZERO}),
        ("WithdrawDelayOutOfRange", {"withdrawDelay": 899}),
    ):
        with refused(reason):
            deposit(world, world.routed_config(**changes))


@each_way
def test_the_gas_fee_is_at_least_the_markets(world, routed, deposit):
    with refused("GasFeeTooLow"):
        deposit(world, routed, GAS_FEE - 1)
    deposit(world, routed, GAS_FEE + 1)
    assert world.tokens(TREASURY) + world.payout.gasFeesOwed() == 2 * GAS_FEE + 1


def test_a_gas_fee_of_zero_sends_the_treasury_nothing(world):
    world.market.set_fees(FEE_BPS, 0)
    world.token.blacklist(TREASURY)
    assert world.state(world.open(world.routed_config(), gas_fee=0)) == (DEPOSIT, 0)


@each_way
@pytest.mark.parametrize("rate", [FEE_BPS - 1, FEE_BPS + 1])
def test_a_channel_opens_at_the_markets_rate_and_keeps_it(world, routed, deposit, rate):
    world.market.set_fees(rate, GAS_FEE)
    with refused("WrongFeeRate"):
        deposit(world, world.routed_config())
    deposit(world, routed)
    assert world.state(routed) == (2 * DEPOSIT, 0)
    assert world.state(world.open(world.routed_config(1, rate), terms=(1, rate))) == (DEPOSIT, 0)


def test_a_deposit_that_bypasses_the_router_does_not_fix_a_rate(world):
    free = world.fund(world.routed_config(1, 0))
    with refused("WrongFeeRate"):
        world.open(free, terms=(1, 0))


def test_a_relayer_can_neither_change_nor_repeat_a_signed_deposit(world, router):
    deposit, *rest = world.deposit_line(world.routed_config())
    for changes in (
        {"amount": DEPOSIT - 1, "gasFee": GAS_FEE + 1},
        {"gasFee": GAS_FEE + 1},
        {"config": deposit.config._replace(payerAuthorizer=STRANGER.address)},
        {"config": world.routed_config(2, salt=deposit.config.salt), "providerId": 2},
    ):
        with refused("FiatTokenV2: invalid signature"):
            router.depositWithAuthorization(deposit._replace(**changes), *rest)
    router.depositWithAuthorization(deposit, *rest)
    with refused("FiatTokenV2: authorization is used or canceled"):
        router.depositWithAuthorization(deposit, *rest)


def test_only_the_payer_may_spend_its_approval(world, router):
    deposit = Deposit(1, FEE_BPS, world.routed_config(), DEPOSIT, GAS_FEE)
    for key in (ALICE, BOB):
        world.token.approve(router.address, DEPOSIT + GAS_FEE - (key is ALICE), sender=key.address)
    with refused("NotThePayer"):
        router.deposit(deposit, sender=BOB.address)
    with refused("ERC20: transfer amount exceeds allowance"):
        router.deposit(deposit, sender=ALICE.address)


def test_only_the_operator_can_charge_its_provider_a_gas_fee_and_only_once(world, router):
    config = world.routed_config()
    deposit, data, signature = world.sponsor_line(config)
    for line in (
        world.sponsor_line(config, key=RIVAL),
        (deposit._replace(gasFee=GAS_FEE + 1), data, signature),
        (deposit._replace(amount=1), world.collector_data(config, 1), signature),
        (deposit, world.collector_data(config), signature),
    ):
        with refused("InvalidSignature"):
            router.sponsorDeposit(*line)
    router.sponsorDeposit(deposit, data, signature)
    with refused("FiatTokenV2: authorization is used or canceled"):
        router.sponsorDeposit(deposit, data, signature)
    with refused("NotTheRouter"):
        world.payout.chargeGasFee(1, sender=OPERATOR.address)


def test_a_first_deposit_that_went_straight_to_the_escrow_can_be_recorded_once(world, router):
    line = world.sponsor_line(config := world.routed_config(), 0)
    with refused("ZeroDeposit"):
        router.sponsorDeposit(*line)
    world.fund(config)
    router.sponsorDeposit(*line)
    assert (router.deposits(world.id(config)), world.payout.gasFeesOwed()) == (1, GAS_FEE)
    with refused("ZeroDeposit"):
        router.sponsorDeposit(*line)

    sponsored(world, other := world.fund(world.routed_config()))
    assert (world.state(config), world.state(other)) == ((DEPOSIT, 0), (2 * DEPOSIT, 0))


def test_tokens_that_stray_into_the_router_fund_nobodys_channel(world, router, routed):
    world.token.mint(router.address, 5)
    with refused("OnlyX402BatchSettlement"):
        router.collect(ZERO, routed.token, 5, bytes(32), b"")
    with refused(selector("NotDepositing()")):
        world.escrow.deposit(routed, 5, router.address, b"")


def test_either_key_of_the_payer_may_request_a_close_in_person_or_by_signature(world, router):
    for key in (ALICE, SESSION):
        in_person, relayed = world.routed_config(), world.routed_config()
        router.requestClose(in_person, b"", sender=key.address)
        router.requestClose(*world.close_line(relayed, key))
        request = {"closableAt": now() + DELAY, "channelId": world.id(relayed)}
        assert router.logs == [("CloseRequested", request)]
        assert router.closableAt(world.id(in_person)) == now() + DELAY


def test_nobody_else_may_request_a_close(world, router, routed):
    signature = world.close_line(routed)[1]
    for line in (
        world.close_line(routed, OPERATOR),
        (world.routed_config(), signature),
        (world.routed_config(payerAuthorizer=ZERO), bytes(65)),
        *((routed, spoil(signature)) for spoil in SPOILERS.values()),
    ):
        with refused("InvalidSignature"):
            router.requestClose(*line, sender=OPERATOR.address)


@each_way
def test_a_request_to_close_is_final(world, router, routed, deposit):
    router.requestClose(*world.close_line(routed))
    with refused("CloseAlreadyRequested"):
        router.requestClose(*world.close_line(routed))
    with refused("CloseAlreadyRequested"):
        deposit(world, routed)


def test_anyone_may_close_after_the_delay_in_which_the_provider_claims(world, router, routed):
    with refused("CloseNotRequested"):
        world.payout.close(routed)
    router.requestClose(*world.close_line(routed))
    warp(now() + DELAY - 1)
    with refused("CloseDelayNotElapsed"):
        world.payout.close(routed)
    world.earn(routed, 7)

    warp(now() + 1)
    world.payout.close(routed, sender=STRANGER.address)
    assert (world.state(routed), world.tokens(ALICE)) == ((7, 7), FUNDS - GAS_FEE - 7)


def test_a_payout_contract_closes_only_its_own_channels(world, router, routed):
    router.createPayout(2, FEE_BPS)
    assert names(router) == ["PayoutCreated"]
    router.requestClose(*world.close_line(routed))
    warp(now() + DELAY)
    with refused("NotAuthorizedToRefund"):
        world.payout_of(2, FEE_BPS).close(routed)


def test_one_call_reads_all_that_is_known_of_each_channel(world, router, routed):
    world.earn(routed, 7)
    for nonce in range(3):
        world.escrow.refundWithSignature(*world.refund_line(routed, 1, nonce, OPERATOR))
    world.start_withdrawal(routed, 5)
    router.requestClose(*world.close_line(routed))
    assert router.channelStates([bytes(32), world.id(routed)]) == (
        (0,) * 7,
        (DEPOSIT - 3, 7, 5, now(), 3, 1, now() + DELAY),
    )
