# pragma version 0.4.3
"""
@title Rewards with the earned and getReward of Synthetix's StakingRewards
"""

from ethereum.ercs import IERC20

rewardsToken: public(address)
earned: public(HashMap[address, uint256])


@deploy
def __init__(token: address):
    self.rewardsToken = token


@external
def accrue(staker: address, amount: uint256):
    self.earned[staker] += amount


@external
def getReward():
    amount: uint256 = self.earned[msg.sender]
    self.earned[msg.sender] = 0
    assert extcall IERC20(self.rewardsToken).transfer(msg.sender, amount)
