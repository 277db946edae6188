# pragma version 0.4.3
"""
@title Environment
@notice Shows what a call sees of its block, and has resolvers that depend on it.
"""


@external
@view
def seen() -> (uint256, uint256, uint256, uint256):
    return block.timestamp, block.number, block.basefee, tx.gasprice


@external
@view
def priceAtMost(price: uint256) -> (bool, Bytes[4]):
    return tx.gasprice <= price, method_id("increment()")


@external
@view
def notBefore(time: uint256) -> (bool, Bytes[4]):
    return block.timestamp >= time, method_id("increment()")


@external
@view
def long(seed: uint256) -> uint256[32]:
    return empty(uint256[32])
