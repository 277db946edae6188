# pragma version 0.4.3
"""
@title Puppet
@notice A collector or a signer that meets every call in the one way that it was deployed with.
"""

ANSWER: immutable(Bytes[64])
REVERTS: immutable(bool)
TARGET: immutable(address)
CALL: immutable(Bytes[1024])


@deploy
def __init__(answer: Bytes[64], reverts: bool, target: address, call: Bytes[1024]):
    ANSWER = answer
    REVERTS = reverts
    TARGET = target
    CALL = call


@external
@raw_return
def __default__() -> Bytes[64]:
    if TARGET != empty(address):
        raw_call(TARGET, CALL)
    if REVERTS:
        raw_revert(ANSWER)
    return ANSWER
