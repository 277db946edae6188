# pragma version 0.4.3
"""
@title An exchange with the exactInputSingle of Uniswap's SwapRouter02
@notice It pays from its own holdings, at a rate that anyone may set.
"""

from ethereum.ercs import IERC20


struct Swap:
    tokenIn: address
    tokenOut: address
    fee: uint24
    recipient: address
    amountIn: uint256
    amountOutMinimum: uint256
    sqrtPriceLimitX96: uint160


# Atomic units out for 10**18 in.
rate: uint256


@external
def setRate(rate: uint256):
    self.rate = rate


@external
@payable
def exactInputSingle(swap: Swap) -> uint256:
    out: uint256 = swap.amountIn * self.rate // 10**18
    assert out >= swap.amountOutMinimum, "Too little received"

    assert extcall IERC20(swap.tokenIn).transferFrom(msg.sender, self, swap.amountIn)
    assert extcall IERC20(swap.tokenOut).transfer(swap.recipient, out)
    return out
