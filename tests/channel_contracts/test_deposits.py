"""Deposits into the escrow, through x402's collector and through hostile ones."""

import boa
import eth_abi
import pytest

from tests.channel_contracts.world import DEPOSIT, MAX_AMOUNT, names, puppet
from tests.contracts.evm import RELAYER, ZERO, now, refused, selector
from tests.contracts.market import ALICE, FUNDS, STRANGER


def paying(world, amount):
    """A collector that sends the escrow `amount`, whatever it is asked for."""
    call = world.token.calldata("transfer", world.escrow.address, amount)
    collector = puppet(target=world.token.address, call=call)
    world.token.mint(collector, amount)
    return collector


def test_a_first_deposit_creates_the_channel_and_a_second_adds_to_it(world, escrow):
    config = world.config()
    at = {"channelId": world.id(config)}
    world.fund(config, 1)
    assert escrow.logs == [
        ("ChannelCreated", at | {"config": config}),
        ("Deposited", at | {"sender": RELAYER, "amount": 1, "newBalance": 1}),
    ]
    world.fund(config, 9)
    assert escrow.logs == [("Deposited", at | {"sender": RELAYER, "amount": 9, "newBalance": 10})]
    assert world.state(config) == (10, 0)
    assert [*map(world.tokens, (ALICE, escrow, world.collector))] == [FUNDS - 10, 10, 0]


def test_a_deposit_keeps_the_claims_and_a_pending_withdrawal(world, channel):
    world.claim(channel, 7)
    world.start_withdrawal(channel, 5)
    world.fund(channel, 1)
    assert (world.state(channel), world.pending(channel)) == ((DEPOSIT + 1, 7), (5, now()))


@pytest.mark.parametrize("party", ["payer", "receiver", "receiverAuthorizer", "token"])
def test_only_the_payers_authorizer_may_be_zero(world, party):
    with refused("InvalidChannel"):
        world.fund(world.config(**{party: ZERO}))


def test_the_delay_is_from_fifteen_minutes_to_thirty_days(world, escrow):
    assert (escrow.MIN_WITHDRAW_DELAY(), escrow.MAX_WITHDRAW_DELAY()) == (900, 2_592_000)
    for allowed, beyond in ((900, 899), (2_592_000, 2_592_001)):
        assert world.state(world.fund(world.config(withdrawDelay=allowed))) == (DEPOSIT, 0)
        with refused("WithdrawDelayOutOfRange"):
            world.fund(world.config(withdrawDelay=beyond))


def test_a_deposit_is_checked_in_the_standards_order(world, escrow, channel):
    for reason, config, amount, collector in (
        ("InvalidChannel", world.config(payer=ZERO, withdrawDelay=0), 0, ZERO),
        ("WithdrawDelayOutOfRange", world.config(withdrawDelay=0), 0, ZERO),
        ("ZeroDeposit", channel, 0, ZERO),
        ("InvalidCollector", channel, MAX_AMOUNT, ZERO),
        ("DepositOverflow", channel, MAX_AMOUNT, STRANGER.address),
    ):
        with refused(reason):
            escrow.deposit(config, amount, collector, b"")


def test_a_balance_fills_128_bits_and_no_more(world, channel):
    world.token.mint(ALICE.address, 2 * MAX_AMOUNT)
    with refused("DepositOverflow"):
        world.fund(channel, MAX_AMOUNT - DEPOSIT + 1)
    world.fund(channel, MAX_AMOUNT - DEPOSIT)
    world.claim(channel, MAX_AMOUNT)
    assert world.state(channel) == (MAX_AMOUNT, MAX_AMOUNT)


@pytest.mark.parametrize("paid", [0, 9, 11])
def test_a_collector_must_bring_exactly_the_amount(world, escrow, channel, paid):
    with refused("DepositCollectionFailed"):
        escrow.deposit(channel, 10, paying(world, paid), b"")


def test_any_contract_may_collect_and_is_given_the_deposits_terms(world, escrow):
    config, collector, data = world.config(), paying(world, 10), b"\xda" * 1024
    terms = (config.payer, config.token, 10, world.id(config), data)
    escrow.deposit(config, 10, collector, data)
    assert names(escrow) == ["ChannelCreated", "Deposited"]
    assert bytes(escrow.computation.children[1].msg.data) == world.collector.calldata(
        "collect", *terms
    )


def test_a_collectors_revert_is_passed_on_and_one_without_code_fails(world, escrow, channel):
    with refused(b"no way"):
        escrow.deposit(channel, 1, puppet(b"no way", reverts=True), b"")
    with refused(b""):
        escrow.deposit(channel, 1, STRANGER.address, b"")


def test_only_the_escrow_may_ask_the_collector(world, escrow):
    config = world.config()
    assert world.collector.x402BatchSettlement() == escrow.address
    terms = (config.payer, config.token, DEPOSIT, world.id(config), world.collector_data(config))
    with refused("OnlyX402BatchSettlement"):
        world.collector.collect(*terms, sender=STRANGER.address)


def test_an_authorization_funds_one_channel_with_one_amount_once(world, escrow):
    config, collector = world.config(), world.collector.address
    data = world.collector_data(config)
    for other in ((world.config(), DEPOSIT), (config, DEPOSIT - 1)):
        with refused("FiatTokenV2: invalid signature"):
            escrow.deposit(*other, collector, data)
    escrow.deposit(config, DEPOSIT, collector, data)
    with refused("FiatTokenV2: authorization is used or canceled"):
        escrow.deposit(config, DEPOSIT, collector, data)


def test_an_authorization_keeps_its_window(world, escrow, channel):
    def deposit(*valid):
        escrow.deposit(channel, 1, world.collector.address, world.collector_data(channel, 1, valid))

    with refused("FiatTokenV2: authorization is not yet valid"):
        deposit(now(), now() + 1)
    with refused("FiatTokenV2: authorization is expired"):
        deposit(now() - 1, now())
    deposit(now() - 1, now() + 1)


def test_the_collector_passes_on_the_longest_signature_that_its_data_can_hold(world, escrow):
    token, signature = puppet(), b"\x51" * 864
    data = eth_abi.encode(["uint256", "uint256", "uint256", "bytes"], [0, 1, 2, signature])
    world.collector.collect(ALICE.address, token, 1, bytes(32), data, sender=escrow.address)
    call = bytes(world.collector.computation.children[0].msg.data)
    form = "receiveWithAuthorization(address,address,uint256,uint256,uint256,bytes32,bytes)"
    assert (len(data), call[:4], call[-864:]) == (1024, selector(form), signature)


def test_the_escrow_takes_no_native_currency_and_no_unknown_call(world, escrow):
    boa.env.set_balance(RELAYER, 1)
    call = escrow.calldata("settle", ZERO, ZERO)

    def fails(data, value=0):
        return boa.env.execute_code(escrow.address, RELAYER, value=value, data=data).is_error

    assert (fails(b""), fails(b"\1\2\3\4"), fails(call, 1)) == (True, True, True)
    assert not fails(call + b"trailing bytes")
