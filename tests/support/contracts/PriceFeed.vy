# pragma version 0.4.3
"""
@title PriceFeed
@notice A feed with Chainlink's aggregator interface, which anyone may set.
"""

decimals: public(constant(uint8)) = 8
description: public(String[600])
latestAnswer: public(int256)
updatedAt: public(uint256)
round: uint80


@deploy
def __init__(answer: int256):
    self.description = "ETH / USD"
    self.latestAnswer = answer
    self.updatedAt = block.timestamp


@external
def set(answer: int256):
    self.latestAnswer = answer
    self.updatedAt = block.timestamp
    self.round += 1


@external
def setDescription(description: String[600]):
    self.description = description


@external
@view
def latestRoundData() -> (uint80, int256, uint256, uint256, uint80):
    return self.round, self.latestAnswer, self.updatedAt, self.updatedAt, self.round
