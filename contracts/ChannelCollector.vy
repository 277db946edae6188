# pragma version 0.4.3
# pragma evm-version cancun
"""
@title ChannelCollector
@license MIT
@notice x402's ERC-3009 deposit collector: it moves a payer's signed deposit into the escrow.
"""

from .channels import erc20
from .channels import errors
from .channels import types


interface Erc3009:
    def receiveWithAuthorization(
        payer: address,
        payee: address,
        amount: uint256,
        validAfter: uint256,
        validBefore: uint256,
        nonce: bytes32,
        signature: Bytes[MAX_SIGNATURE_BYTES],
    ): nonpayable


# What the collector's data has room for, after its five words.
MAX_SIGNATURE_BYTES: constant(uint256) = types.MAX_COLLECTOR_DATA_BYTES - 5 * 32

x402BatchSettlement: public(immutable(address))


@deploy
def __init__(escrow: address):
    x402BatchSettlement = escrow


@external
def collect(
    payer: address,
    token: address,
    amount: uint256,
    channelId: bytes32,
    collectorData: Bytes[types.MAX_COLLECTOR_DATA_BYTES],
):
    """
    @notice Spend the payer's authorization, and pass `amount` on to the escrow.
    @dev The nonce covers the channel's id, so an authorization can fund no other channel.
    @param collectorData The ABI encoding of `validAfter`, `validBefore`, a salt and the signature.
    """
    errors.require(msg.sender == x402BatchSettlement, errors.ONLY_X402_BATCH_SETTLEMENT)
    valid_after: uint256 = 0
    valid_before: uint256 = 0
    salt: bytes32 = empty(bytes32)
    signature: Bytes[MAX_SIGNATURE_BYTES] = b""
    valid_after, valid_before, salt, signature = abi_decode(
        collectorData, (uint256, uint256, bytes32, Bytes[MAX_SIGNATURE_BYTES])
    )

    nonce: bytes32 = keccak256(concat(channelId, salt))
    extcall Erc3009(token).receiveWithAuthorization(
        payer, self, amount, valid_after, valid_before, nonce, signature
    )
    erc20.transfer(token, msg.sender, amount)
