# pragma version 0.4.3
"""
@title RollupPrices
@notice Answers as the OP Stack's GasPriceOracle and Arbitrum's ArbGasInfo do.
"""


@external
@view
def getL1FeeUpperBound(size: uint256) -> uint256:
    return 10**15 + size * 10**13


@external
@view
def getPricesInWei() -> uint256[6]:
    return [10**15, 10**13, 0, 0, 0, 0]
