"""A market with the channel contracts, and the signed arguments of their functions."""

from collections import namedtuple
from itertools import count
from pathlib import Path

import boa
import eth_abi

from piecework.keys.wallet import Wallet
from piecework.protocol.channels.signing import (
    ChannelConfig,
    ChannelDomains,
    collector_nonce,
    deposit_nonce,
)
from piecework.protocol.ids import from_hex, to_hex
from tests.contracts.evm import ZERO, Contract, artifact, now, selector
from tests.contracts.market import ALICE, BOB, CURATION, GAS_FEE, OPERATOR, Market, deploy
from tests.contracts.signing import Key
from tests.support.contracts import compiled

PUPPET = Path(__file__).with_name("Puppet.vy")

SESSION, SELLER, CLERK, PAYEE = map(Key, ("session", "seller", "clerk", "payee"))
DEPOSIT, DELAY, FEE_BPS = 1_000_000, 3600, 100
MAX_AMOUNT = 2**128 - 1
MAGIC = bytes.fromhex("1626ba7e") + bytes(28)
FROZEN = "Blacklistable: account is blacklisted"

Config = namedtuple(
    "Config", "payer payerAuthorizer receiver receiverAuthorizer token withdrawDelay salt"
)
Deposit = namedtuple("Deposit", "providerId feeBps config amount gasFee")


def sign(key, digest):
    return Wallet(key.secret).sign(digest)


def error(signature, argument):
    """The revert data of an error with one argument."""
    return selector(signature) + eth_abi.encode([signature[:-1].partition("(")[2]], [argument])


def puppet(answer=b"", reverts=False, target=ZERO, call=b""):
    return Contract.deploy(compiled(PUPPET), answer, reverts, target, call, sender=CURATION).address


def names(contract):
    return [log.name for log in contract.logs]


class World:
    def __init__(self):
        self._serial = count(1)
        self.market = market = Market()
        self.token, jobs = market.token, market.jobs.address
        self.escrow = deploy("ChannelEscrow")
        self.collector = deploy("ChannelCollector", self.escrow.address)
        self.payout_code = deploy("ChannelPayout", self.escrow.address, jobs).address
        parts = (self.escrow.address, self.collector.address, self.payout_code, jobs)
        # With the errors that the router passes on.
        passed_on = [*self.escrow.abi, *market.providers.abi]
        abi = artifact("ChannelRouter")["abi"] + [e for e in passed_on if e["type"] == "error"]
        self.router = Contract(abi, deploy("ChannelRouter", *parts).address)
        self.domains = ChannelDomains(
            boa.env.evm.patch.chain_id, self.escrow.address, self.router.address, self.payout_code
        )
        self.payout = self.payout_of(1, FEE_BPS)

    def payout_of(self, provider_id, fee_bps):
        errors = [entry for entry in self.router.abi if entry["type"] == "error"]
        address = self.domains.payout_of(provider_id, fee_bps)
        return Contract(artifact("ChannelPayout")["abi"] + errors, address)

    def salt(self):
        return next(self._serial).to_bytes(32)

    def config(self, **changes):
        parties = (key.address for key in (ALICE, SESSION, SELLER, CLERK))
        return Config(*parties, self.token.address, DELAY, self.salt())._replace(**changes)

    def routed_config(self, provider_id=1, fee_bps=FEE_BPS, **changes):
        payout = self.domains.payout_of(provider_id, fee_bps)
        return self.config(**{"receiver": payout, "receiverAuthorizer": payout} | changes)

    def id(self, config):
        # Unvalidated, since some tests need a delay that no channel can have.
        fields = dict(
            zip(ChannelConfig.model_fields, (*config[:-1], to_hex(config.salt)), strict=True)
        )
        return from_hex(self.domains.channel_id(ChannelConfig.model_construct(**fields)))

    def state(self, config):
        """The channel's balance and its total claimed."""
        return self.escrow.channels(self.id(config))

    def pending(self, config):
        return self.escrow.pendingWithdrawals(self.id(config))

    def tokens(self, holder):
        return self.token.balanceOf(getattr(holder, "address", holder))

    # Signed arguments, not yet sent

    def authorization(self, config, payee, amount, valid, nonce):
        payer = {ALICE.address: ALICE, BOB.address: BOB}.get(config.payer, ALICE)
        payment = (config.payer, payee.address, amount, *valid, nonce)
        return payer.sign(self.market.token_domain, "ReceiveWithAuthorization", *payment)

    def collector_data(self, config, amount=DEPOSIT, valid=None):
        salt, valid = self.salt(), valid or (0, now() + 600)
        nonce = collector_nonce(to_hex(self.id(config)), salt)
        signature = self.authorization(config, self.collector, amount, valid, nonce)
        types = ["uint256", "uint256", "bytes32", "bytes"]
        return eth_abi.encode(types, [*valid, salt, signature])

    def deposit_line(self, config, amount=DEPOSIT, gas_fee=GAS_FEE, terms=(1, FEE_BPS)):
        salt, until = self.salt(), now() + 600
        nonce = deposit_nonce(to_hex(self.id(config)), amount, salt)
        signature = self.authorization(config, self.router, amount + gas_fee, (0, until), nonce)
        return Deposit(*terms, config, amount, gas_fee), until, salt, signature

    def sponsor_line(self, config, amount=DEPOSIT, gas_fee=GAS_FEE, key=OPERATOR):
        data = self.collector_data(config, amount)
        digest = self.domains.sponsor_deposit(to_hex(self.id(config)), amount, gas_fee, data)
        return Deposit(1, FEE_BPS, config, amount, gas_fee), data, sign(key, digest)

    def row(self, config, total, ceiling=None, key=SESSION, spoil=bytes):
        ceiling = total if ceiling is None else ceiling
        signature = sign(key, self.domains.voucher(to_hex(self.id(config)), ceiling))
        return (config, ceiling), spoil(signature), total

    def claim_line(self, rows, key=CLERK):
        entries = [(to_hex(self.id(config)), top, total) for (config, top), _, total in rows]
        return rows, sign(key, self.domains.claim_batch(entries))

    def refund_line(self, config, amount, nonce=0, key=CLERK):
        digest = self.domains.refund(to_hex(self.id(config)), nonce, amount)
        return config, amount, nonce, sign(key, digest)

    def close_line(self, config, key=SESSION):
        return config, sign(key, self.domains.close_channel(to_hex(self.id(config))))

    def payee_line(self, payee, key=OPERATOR, nonce=0, provider_id=1):
        digest = self.domains.set_payout_address(provider_id, payee, nonce)
        return provider_id, payee, sign(key, digest)

    # Transactions

    def fund(self, config, amount=DEPOSIT):
        data = self.collector_data(config, amount)
        self.escrow.deposit(config, amount, self.collector.address, data)
        return config

    def open(self, config, *args, **options):
        self.router.depositWithAuthorization(*self.deposit_line(config, *args, **options))
        return config

    def claim(self, *args, **options):
        self.escrow.claim([self.row(*args, **options)], sender=SELLER.address)

    def earn(self, config, total, key=OPERATOR):
        """Claim from a channel whose receiver is a payout contract."""
        self.escrow.claimWithSignature(*self.claim_line([self.row(config, total)], key))

    def refund(self, config, amount):
        self.escrow.refund(config, amount, sender=SELLER.address)

    def start_withdrawal(self, config, amount):
        self.escrow.initiateWithdraw(config, amount, sender=ALICE.address)

    def finish_withdrawal(self, config):
        self.escrow.finalizeWithdraw(config, sender=ALICE.address)

    def rotate(self, key):
        self.market.providers.setOperator(1, key.address)
