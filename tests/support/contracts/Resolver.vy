# pragma version 0.4.3
"""
@title Resolver
@notice A Gelato resolver that has a `Counter` called with `add` until it reaches a goal.
"""


interface Counter:
    def count() -> uint256: view


counter: public(immutable(Counter))
selector: public(bytes4)


@deploy
def __init__(target: Counter):
    counter = target
    self.selector = method_id("add(uint256)", output_type=bytes4)


@external
def setSelector(selector: bytes4):
    self.selector = selector


@external
@view
def checker(goal: uint256) -> (bool, Bytes[36]):
    count: uint256 = staticcall counter.count()
    if count >= goal:
        return False, b"nothing to do"
    return True, concat(self.selector, convert(goal - count, bytes32))
