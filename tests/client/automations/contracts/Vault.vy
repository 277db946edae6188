# pragma version 0.4.3
"""
@title A vault with the deposit of ERC-4626, at two assets for each share
"""

from ethereum.ercs import IERC20

asset: public(address)
balanceOf: public(HashMap[address, uint256])


@deploy
def __init__(asset: address):
    self.asset = asset


@external
def deposit(assets: uint256, receiver: address) -> uint256:
    assert extcall IERC20(self.asset).transferFrom(msg.sender, self, assets)
    self.balanceOf[receiver] += assets // 2
    return assets // 2
