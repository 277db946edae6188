# pragma version 0.4.3
"""
@title Balances
@notice Money that the registry holds for an account outside any job: deposits, refunds of prepaid
        jobs, and payouts that the token refused. Only the account can spend or withdraw it.
"""

from ..shared import ecdsa
from ..shared import errors
from . import messages
from . import token

uses: messages
uses: token


event Deposited:
    owner: indexed(address)
    amount: uint256


event Withdrawn:
    owner: indexed(address)
    to: address
    amount: uint256


WITHDRAWAL_TYPEHASH: public(constant(bytes32)) = keccak256(
    "Withdrawal(address owner,address to,uint256 amount,uint256 nonce,uint64 deadline)"
)
DEPOSIT_TAG: constant(bytes32) = keccak256("piecework.deposit")

balanceOf: public(HashMap[address, uint256])
withdrawalNonce: public(HashMap[address, uint256])


# The owner


@external
@nonreentrant
def deposit(amount: uint256):
    """
    @notice Add to the caller's balance, from an approval on the token.
    """
    self.credit_deposit(msg.sender, amount)

    token.check(token.pull_approved(msg.sender, amount))


@external
@nonreentrant
def withdraw(to: address, amount: uint256):
    """
    @notice Send part of the caller's balance to `to`.
    """
    self.pay_out(msg.sender, to, amount)


# Anyone, with the owner's signature


@external
@nonreentrant
def depositWithAuthorization(
    owner: address,
    amount: uint256,
    validBefore: uint256,
    salt: bytes32,
    authSig: Bytes[ecdsa.MAX_BYTES],
):
    """
    @notice Add to `owner`'s balance, from an EIP-3009 authorization, which the token checks.
    @dev The nonce hashes 64 bytes and a job id 52, so a job's authorization is never a deposit.
    """
    self.credit_deposit(owner, amount)

    payment: token.Payment = token.Payment(
        payer=owner,
        amount=amount,
        valid_before=validBefore,
        nonce=keccak256(concat(DEPOSIT_TAG, salt)),
    )
    token.check(token.pull_authorized(payment, ecdsa.parse(authSig)))


@external
@nonreentrant
def withdrawWithSignature(
    owner: address, to: address, amount: uint256, deadline: uint64, sig: Bytes[ecdsa.MAX_BYTES]
):
    """
    @notice Send part of `owner`'s balance to `to`, up to and at `deadline`.
    @param sig A `Withdrawal` over the current `withdrawalNonce(owner)`.
    """
    nonce: uint256 = self.withdrawalNonce[owner]
    struct_hash: bytes32 = keccak256(
        abi_encode(WITHDRAWAL_TYPEHASH, owner, to, amount, nonce, deadline)
    )
    errors.require(block.timestamp <= convert(deadline, uint256), errors.WITHDRAWAL_EXPIRED)
    errors.require(
        messages.signed(owner, struct_hash, ecdsa.parse(sig)), errors.INVALID_WITHDRAWAL_SIGNATURE
    )

    self.withdrawalNonce[owner] = nonce + 1
    self.pay_out(owner, to, amount)


# Internals


@internal
def credit(owner: address, amount: uint256):
    self.balanceOf[owner] += amount


@internal
def try_debit(owner: address, amount: uint256) -> bool:
    held: uint256 = self.balanceOf[owner]
    if held < amount:
        return False
    self.balanceOf[owner] = held - amount
    return True


@internal
def credit_deposit(owner: address, amount: uint256):
    self.credit(owner, amount)
    log Deposited(owner=owner, amount=amount)


@internal
def pay_out(owner: address, to: address, amount: uint256):
    errors.require(to != empty(address) and to != self, errors.INVALID_RECIPIENT)
    errors.require(self.try_debit(owner, amount), errors.INSUFFICIENT_BALANCE)
    log Withdrawn(owner=owner, to=to, amount=amount)

    token.check(token.push(to, amount))
