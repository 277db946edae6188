# pragma version 0.4.3
"""
@title Payouts
@notice Adds up what one call owes to each payee, and sends it in one transfer.
@dev The tally is transient. Whoever calls `owe` must call `flush` before it returns.
"""

from . import balances
from . import token
from . import types

uses: balances
uses: token


event PayoutHeld:
    payee: indexed(address)
    amount: uint256


# A client and an operator for each line, and the treasury.
MAX_PAYEES: constant(uint256) = 2 * types.MAX_LINES + 1

payees: transient(DynArray[address, MAX_PAYEES])
owed: transient(HashMap[address, uint256])


@internal
def owe(payee: address, amount: uint256):
    if amount == 0:
        return
    so_far: uint256 = self.owed[payee]
    if so_far == 0:
        self.payees.append(payee)
    self.owed[payee] = so_far + amount


@internal
def flush():
    """
    @notice Pay everyone. What the token refuses to send becomes the payee's balance, so that one
            frozen account holds up nobody else.
    """
    for payee: address in self.payees:
        amount: uint256 = self.owed[payee]
        self.owed[payee] = 0
        if len(token.push(payee, amount)) != 0:
            balances.credit(payee, amount)
            log PayoutHeld(payee=payee, amount=amount)
    self.payees = []
