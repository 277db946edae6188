"""Our digests and addresses, held against the channel contracts on the development chain."""

import pytest

from piecework.chain.errors import Reverted
from piecework.protocol.channels.signing import ChannelConfig, deposit_nonce
from piecework.protocol.ids import from_hex, to_hex
from piecework.protocol.signing import Domains

DEPOSIT, GAS_FEE, DELAY, SALT = 1_000_000, 30_000, 3_600, bytes(32)


@pytest.fixture
async def funded(chain):
    """The config and id of a channel that the client has funded for provider 1."""
    channels, token, payer = chain.contracts.channels, chain.contracts.usdc, chain.wallet("client")
    payout = channels.domains.payout_of(1, 100)
    config = ChannelConfig(
        payer=payer.address,
        payer_authorizer=payer.address,
        receiver=payout,
        receiver_authorizer=payout,
        token=token.address,
        withdraw_delay=DELAY,
        salt=to_hex(SALT),
    )
    channel_id, until = channels.domains.channel_id(config), await chain.now() + 600
    name, version = await token.read("name"), await token.read("version")
    domains = Domains(chain.deployment.chain_id, "", "", "", token.address, name, version)
    payment = (DEPOSIT + GAS_FEE, until, deposit_nonce(channel_id, DEPOSIT, SALT))
    signature = payer.sign(domains.authorization(payer.address, channels.router.address, *payment))
    deposit = (1, 100, config.values, DEPOSIT, GAS_FEE)
    await relay(chain, channels.router, "depositWithAuthorization", deposit, until, SALT, signature)
    return config, channel_id


async def relay(chain, contract, function, *args):
    await chain.send(chain.wallet("relayer"), contract.call(function, *args))


async def tokens(chain, role):
    return await chain.contracts.usdc.read("balanceOf", chain.wallet(role).address)


async def test_a_claim_and_a_refund_pay_everybody_their_share(chain, funded):
    (config, channel_id), channels = funded, chain.contracts.channels
    domains, escrow, operator = channels.domains, channels.escrow, chain.wallet("provider")
    before = await tokens(chain, "client")
    voucher = chain.wallet("client").sign(domains.voucher(channel_id, 20_000))
    rows = [((config.values, 20_000), voucher, 10_100)]
    claim = operator.sign(domains.claim_batch([(channel_id, 20_000, 10_100)]))
    refund = operator.sign(domains.refund(channel_id, 0, DEPOSIT - 10_100))
    parts = [
        escrow.call("claimWithSignature", rows, claim).data,
        escrow.call("refundWithSignature", config.values, DEPOSIT - 10_100, 0, refund).data,
    ]
    await relay(chain, escrow, "multicall", parts)
    await relay(chain, channels.payout_at(config.receiver), "payOut")

    assert await tokens(chain, "client") - before == DEPOSIT - 10_100
    assert await tokens(chain, "provider") == 10_000
    assert await tokens(chain, "treasury") == GAS_FEE + 100
    assert (await channels.read_states([channel_id]))[channel_id].unclaimed == 0


async def test_a_signed_request_refunds_the_channel_only_after_its_delay(chain, funded):
    (config, channel_id), channels = funded, chain.contracts.channels
    payout, before = channels.payout_at(config.receiver), await tokens(chain, "client")
    signature = chain.wallet("client").sign(channels.domains.close_channel(channel_id))
    await relay(chain, channels.router, "requestClose", config.values, signature)
    assert await channels.router.read("closableAt", from_hex(channel_id)) > await chain.now()
    with pytest.raises(Reverted, match="CloseDelayNotElapsed"):
        await relay(chain, payout, "close", config.values)

    await chain.advance(DELAY)
    await relay(chain, payout, "close", config.values)
    assert await tokens(chain, "client") - before == DEPOSIT
