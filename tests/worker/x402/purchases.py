"""The call that these tests buy, what it costs, and payments for it that are made by hand."""

import base64
import json
import secrets

from eth_abi import encode

from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.signing import CANONICAL_COLLECTOR, collector_nonce
from piecework.protocol.ids import to_hex
from piecework.protocol.payloads import units_in_of
from piecework.protocol.signing import Domains
from tests.worker.channels.hand_client import FEE_BPS, GAS_FEE, Channel

INPUT = {"messages": [{"role": "user", "content": "Count to five."}], "max_tokens": 100}
CHAT = {"model": "chat"} | INPUT
STREAM = CHAT | {"stream": True}
ANSWER = "One two three four five"
UNITS_IN = units_in_of(INPUT)
PRICE = UNITS_IN + 2 * 5
AMOUNT = with_fee(UNITS_IN + 2 * 100, FEE_BPS) + 1 + GAS_FEE
DEPOSIT = 10 * GAS_FEE


def total_after(calls, deposits=1):
    return with_fee(calls * PRICE, FEE_BPS) + deposits * GAS_FEE


def url_of(seller, path="/v1/chat/completions"):
    return seller.worker.url + path


def header_of(response, name):
    return json.loads(base64.b64decode(response.headers[name]))


def receipt_of(response):
    return header_of(response, "payment-response")


def total_of(response):
    assert response.status_code == 200, response.text
    return int(receipt_of(response)["extra"]["channelState"]["chargedCumulativeAmount"])


def rejection_of(response):
    assert response.status_code == 402, response.text
    error = header_of(response, "payment-required")["error"]
    assert error.startswith("invalid_batch_settlement_evm_")
    return error.removeprefix("invalid_batch_settlement_evm_")


def events_of(response):
    return [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]


class StockChannel(Channel):
    """The channel that a stock client opens, whose salt is zero."""

    def __init__(self, chain, payer=None, **terms):
        super().__init__(chain, payer, **{"salt": to_hex(bytes(32))} | terms)

    def payment(self, ceiling, kind="voucher", signer=None, **fields):
        names = [
            "payer",
            "payerAuthorizer",
            "receiver",
            "receiverAuthorizer",
            "token",
            "withdrawDelay",
            "salt",
        ]
        signature = to_hex(self.voucher(ceiling, signer).signature)
        voucher = {"channelId": self.id, "maxClaimableAmount": str(ceiling), "signature": signature}
        config = dict(zip(names, self.config.model_dump().values(), strict=True))
        return {"type": kind, "channelConfig": config, "voucher": voucher} | fields

    async def deposit_payment(self, ceiling=AMOUNT, amount=DEPOSIT, signer=None, valid=(-600, 600)):
        token, salt, now = (
            self.chain.contracts.usdc,
            secrets.token_bytes(32),
            await self.chain.now(),
        )
        name, version = await token.read("name"), await token.read("version")
        domains = Domains(self.domains.chain_id, "", "", "", token.address, name, version)
        after, before = now + valid[0], now + valid[1]
        terms = (amount, before, collector_nonce(self.id, salt), after)
        digest = domains.authorization(self.payer.address, CANONICAL_COLLECTOR, *terms)
        signature = (signer or self.payer).sign(digest)
        words = (after, before, int.from_bytes(salt), signature)
        self.collector_data = encode(["uint256", "uint256", "uint256", "bytes"], words)
        signed = {"validAfter": str(after), "validBefore": str(before)}
        signed |= {"salt": to_hex(salt), "signature": to_hex(signature)}
        deposit = {"amount": str(amount), "authorization": {"erc3009Authorization": signed}}
        return self.payment(ceiling, "deposit", deposit=deposit)

    def headers(self, payment, **accepted):
        offer = {"scheme": "batch-settlement", "network": f"eip155:{self.domains.chain_id}"}
        envelope = {"x402Version": 2, "accepted": offer | accepted, "payload": payment}
        return {"payment-signature": base64.b64encode(json.dumps(envelope).encode()).decode()}
