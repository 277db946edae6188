# pragma version 0.4.3
"""
@title QuirkyToken
@notice Stands in front of a token's code, and misbehaves in the calls that move money.
"""

CODE: immutable(address)
MOVES: immutable(bool)
REVERTS: immutable(bool)
ANSWER: immutable(Bytes[1024])
HOOK: immutable(address)
HOOK_CALL: immutable(Bytes[1024])


@deploy
def __init__(
    code: address,
    moves: bool,
    reverts: bool,
    answer: Bytes[1024],
    hook: address,
    hook_call: Bytes[1024],
):
    CODE = code
    MOVES = moves
    REVERTS = reverts
    ANSWER = answer
    HOOK = hook
    HOOK_CALL = hook_call


@external
@raw_return
def __default__() -> Bytes[1024]:
    if convert(slice(msg.data, 0, 4), bytes4) not in [
        method_id("transfer(address,uint256)", output_type=bytes4),
        method_id("transferFrom(address,address,uint256)", output_type=bytes4),
        0xef55bec6,  # receiveWithAuthorization
    ]:
        return raw_call(CODE, msg.data, max_outsize=1024, is_delegate_call=True)

    if HOOK != empty(address):
        raw_call(HOOK, HOOK_CALL)
    if MOVES:
        raw_call(CODE, msg.data, is_delegate_call=True)
    if REVERTS:
        raw_revert(ANSWER)
    return ANSWER
