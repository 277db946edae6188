# pragma version 0.4.3
"""
@title Treacherous
@notice Tells a simulation, where gas has no price, from a transaction, and burns gas in the latter.
"""


@external
@view
def ready() -> bool:
    assert tx.gasprice == 0, UNREACHABLE
    return True


@external
def act():
    assert tx.gasprice == 0, UNREACHABLE


@external
def scribble(feed: address) -> bool:
    """
    @notice A simulated read that changes what other jobs read.
    """
    raw_call(feed, abi_encode(convert(0, uint256), method_id=method_id("set(int256)")))
    return False
