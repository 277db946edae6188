import pytest
from eth_account import Account

from piecework.chain.tx.journal import TxRecord
from piecework.chain.tx.policy import GasFees
from piecework.chain.tx.transactions import sign
from piecework.keys.wallet import Wallet
from piecework.protocol.ids import from_hex, to_hex


@pytest.mark.parametrize("to", [None, "0x" + "00" * 20, "0x" + "ab" * 20])
@pytest.mark.parametrize(
    ("data", "number"),
    [(b"", 0), (b"\x00", 127), (bytes(70_000), 2**63)],
    ids=["empty", "short", "long"],
)
def test_a_transaction_is_signed_as_eth_account_signs_it(to, data, number):
    wallet = Wallet(b"\x07" * 32)
    shared = {"data": data, "value": number, "gas": 21_000, "nonce": number}
    record = TxRecord(chain_id=8453, sender=wallet.address, key=None, to=to, **shared)
    fields = {"chainId": 8453, "to": from_hex(to or ""), **shared}
    fees = {"maxFeePerGas": number + 1, "maxPriorityFeePerGas": number}
    theirs = Account.sign_transaction(fields | fees, wallet.secret)
    ours = sign(wallet, record, GasFees(max_fee=number + 1, tip=number))
    assert ours == (to_hex(bytes(theirs.hash)), to_hex(bytes(theirs.raw_transaction)))
