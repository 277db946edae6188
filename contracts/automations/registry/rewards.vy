# pragma version 0.4.3
"""
@title Rewards
@notice The second word of a definition: `rewardMin` 96, `rewardMax` 96 and `atBasefee` 64 bits.
"""

LEAST: constant(uint256) = 160
AT_BASEFEE: constant(uint256) = 2**64 - 1


@internal
@pure
def most(reward: uint256) -> uint256:
    return (reward >> 64) & (2**96 - 1)


@internal
@view
def present(reward: uint256) -> uint256:
    at_basefee: uint256 = reward & AT_BASEFEE
    if at_basefee == 0 or block.basefee <= at_basefee:
        return reward >> LEAST
    return min(self.most(reward), (reward >> LEAST) * block.basefee // at_basefee)


@internal
@pure
def is_lowered(old: uint256, new: uint256) -> bool:
    if new >> LEAST < old >> LEAST or self.most(new) < self.most(old):
        return True
    # Unless it starts at the old ceiling, a reward that rose must start to rise no later.
    if old & AT_BASEFEE == 0 or new >> LEAST >= self.most(old):
        return False
    return new & AT_BASEFEE == 0 or new & AT_BASEFEE > old & AT_BASEFEE
