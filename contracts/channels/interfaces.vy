# pragma version 0.4.3
"""
@title Channel interfaces
@notice What the router and the payout contracts call.
"""

from . import types


interface Escrow:
    def deposit(
        config: types.ChannelConfig,
        amount: uint128,
        collector: address,
        collectorData: Bytes[types.MAX_COLLECTOR_DATA_BYTES],
    ): nonpayable
    def refund(config: types.ChannelConfig, amount: uint128): nonpayable
    def settle(receiver: address, token: address): nonpayable
    def getChannelId(config: types.ChannelConfig) -> bytes32: view
    def channels(channelId: bytes32) -> (uint128, uint128): view
    def pendingWithdrawals(channelId: bytes32) -> (uint128, uint40): view
    def refundNonce(channelId: bytes32) -> uint256: view


interface Router:
    def closableAt(channelId: bytes32) -> uint256: view
    def payoutAddressOf(providerId: uint32) -> address: view


interface Payout:
    def chargeGasFee(amount: uint256): nonpayable


interface JobRegistry:
    def registry() -> address: view
    def usdc() -> address: view
    def treasury() -> address: view
    def feeBps() -> uint16: view
    def gasFee() -> uint128: view


interface ProviderRegistry:
    def operatorOf(providerId: uint32) -> address: view
