"""The channel contracts' part of the gas snapshot."""

from tests.channel_contracts.world import DELAY, DEPOSIT, FEE_BPS, PAYEE, SELLER, Deposit
from tests.contracts.evm import now, warp
from tests.contracts.market import ALICE, GAS_FEE, OPERATOR

ROWS = 50


def escrow_alone(world, send):
    world.claim(world.fund(world.config()), 1)  # so that the escrow's and the seller's slots exist
    config = world.config()
    for case in ("opening", "a top-up"):
        send(
            f"deposit: {case}",
            config,
            DEPOSIT,
            world.collector.address,
            world.collector_data(config),
        )
    send("claim: 1", [world.row(config, 1)], sender=SELLER.address)
    send("claimWithSignature: 1", *world.claim_line([world.row(config, 2)]))
    rows = [world.row(world.fund(world.config()), 10_100) for _ in range(ROWS)]
    send(f"claimWithSignature: {ROWS}", *world.claim_line(rows))
    rows = [world.row(world.fund(world.config()), 10_100) for _ in range(ROWS)]
    send(f"claim: {ROWS}", rows, sender=SELLER.address)
    send("settle", SELLER.address, config.token)

    send("refund", world.fund(world.config()), DEPOSIT, sender=SELLER.address)
    send("refundWithSignature", *world.refund_line(config, DEPOSIT))
    send("initiateWithdraw", config, 1, sender=ALICE.address)
    warp(now() + DELAY)
    send("finalizeWithdraw", config, sender=ALICE.address)
    send("multicall: a claim and a refund", closing_parts(world, world.fund(world.config())))


def through_the_router(world, to_escrow, to_router, to_payout):
    to_router("createPayout", 2, FEE_BPS)
    first, config = world.routed_config(), world.routed_config()
    to_router("depositWithAuthorization: a provider's first", *world.deposit_line(first))
    for case in ("opening", "a top-up"):
        to_router(f"depositWithAuthorization: {case}", *world.deposit_line(config))
    world.token.approve(world.router.address, DEPOSIT + GAS_FEE, sender=ALICE.address)
    approved = Deposit(1, FEE_BPS, world.routed_config(), DEPOSIT, GAS_FEE)
    to_router("deposit", approved, sender=ALICE.address)

    parts = closing_parts(world, config, key=OPERATOR)
    to_escrow("multicall: a claim and a refund, for a payout contract", parts)
    to_payout("payOut")
    to_router("sponsorDeposit", *world.sponsor_line(world.routed_config()))
    to_router("setPayoutAddress", *world.payee_line(PAYEE.address))
    to_router("requestClose", *world.close_line(first))
    warp(now() + DELAY)
    to_payout("close", first)


def closing_parts(world, config, **signer):
    claim = world.claim_line([world.row(config, 10_100)], **signer)
    refund = world.refund_line(config, world.state(config)[0] - 10_100, **signer)
    return [
        world.escrow.calldata("claimWithSignature", *claim),
        world.escrow.calldata("refundWithSignature", *refund),
    ]
