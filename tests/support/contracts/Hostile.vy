# pragma version 0.4.3
"""
@title Hostile
@notice A target, a token or an owner that behaves badly.
"""

# What the last `attempt` came to.
succeeded: public(bool)
answer: public(Bytes[256])
gasSeen: public(uint256)


@external
@view
def burn() -> uint256:
    raise UNREACHABLE


@external
@payable
def attempt(to: address, data: Bytes[4096]):
    """
    @notice Make a call, and swallow its failure.
    """
    ok: bool = False
    answer: Bytes[256] = b""
    ok, answer = raw_call(to, data, max_outsize=256, value=msg.value, revert_on_failure=False)
    self.succeeded = ok
    self.answer = answer


@external
def noteGas():
    self.gasSeen = msg.gas


@external
@view
def gasLeft() -> uint256:
    return msg.gas


@external
@view
@raw_return
def echo(answer: Bytes[4096]) -> Bytes[4096]:
    return answer


@external
@view
def balanceOf(holder: address) -> uint256:
    return 1


@external
def transfer(to: address, amount: uint256) -> bool:
    """
    @notice Return false for nothing, and burn all gas for more.
    """
    assert amount == 0, UNREACHABLE
    return False
