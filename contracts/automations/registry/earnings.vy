# pragma version 0.4.3
"""
@title Earnings
@notice What the registry owes outside any job: keepers' rewards, the treasury's fees, and refunds
        that the token refused. Only the address that is owed can withdraw it.
"""

from ...jobs import token
from ...shared import curated
from ...shared import errors
from . import ledger

uses: curated
uses: ledger
uses: token


event PayoutHeld:
    payee: indexed(address)
    amount: uint256


event Withdrawn:
    owner: indexed(address)
    to: address
    amount: uint256


event TreasuryChanged:
    treasury: address


treasury: public(address)

# Twice the amount, plus a low bit that stays set. A slot that had gone back to zero would cost a
# keeper 17,100 gas more on the first run after each withdrawal.
owed: HashMap[address, uint256]


@deploy
def __init__(treasury: address):
    self.appoint(treasury)


@external
@nonreentrant
def withdraw(to: address, amount: uint256):
    """
    @notice Send part of the caller's balance to `to`.
    """
    errors.require(to != empty(address) and to != self, errors.INVALID_RECIPIENT)
    if msg.sender == self.treasury:
        self.credit(msg.sender, ledger.take_fees())
    errors.require(amount <= self.owed[msg.sender] >> 1, errors.INSUFFICIENT_BALANCE)

    self.owed[msg.sender] -= amount << 1
    log Withdrawn(owner=msg.sender, to=to, amount=amount)

    token.check(token.push(to, amount))


@external
@nonreentrant
def setTreasury(treasury: address):
    """
    @notice Send later fees elsewhere. Those so far stay with the old treasury.
    """
    curated.only_curation()

    self.credit(self.treasury, ledger.take_fees())
    self.appoint(treasury)


@external
@view
def balanceOf(payee: address) -> uint256:
    return (self.owed[payee] >> 1) + (
        ledger.counters >> ledger.FEES if payee == self.treasury else 0
    )


@internal
def appoint(treasury: address):
    errors.require(treasury != empty(address), errors.ZERO_TREASURY)
    errors.require(treasury != self, errors.INVALID_RECIPIENT)
    self.treasury = treasury
    log TreasuryChanged(treasury=treasury)


@internal
def credit(payee: address, amount: uint256):
    self.owed[payee] = (self.owed[payee] | 1) + (amount << 1)


@internal
def pay_or_hold(payee: address, amount: uint256):
    if len(token.push(payee, amount)) != 0:
        self.credit(payee, amount)
        log PayoutHeld(payee=payee, amount=amount)
