# pragma version 0.4.3
"""
@title Checker
@notice A Gelato checker that says no, with whatever bytes it is given.
"""


@external
@view
def checker(answer: Bytes[256]) -> (bool, Bytes[256]):
    return False, answer
