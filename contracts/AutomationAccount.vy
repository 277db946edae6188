# pragma version 0.4.3
# pragma evm-version cancun
"""
@title AutomationAccount
@license MIT
@notice The code behind every account: the address that an owner's calls come from. It obeys its
        owner, and the registry and the interpreter, which name it only for that owner's jobs.
@dev Each account is a proxy with no storage. Its owner is the last 20 bytes of its code.
"""

from .automations import types
from .shared import errors


interface Token:
    def balanceOf(holder: address) -> uint256: view
    def transfer(to: address, amount: uint256) -> bool: nonpayable
    def transferFrom(holder: address, to: address, amount: uint256) -> bool: nonpayable


interface JobRegistry:
    def balanceOf(holder: address) -> uint256: view
    def withdraw(to: address, amount: uint256): nonpayable


PROXY_BYTES: constant(uint256) = 45
MAX_OWNER_CALL_BYTES: constant(uint256) = 32_768

FAILED: constant(bytes32) = 0xffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff

# The calls whose answer of false is a failure.
TRANSFER: constant(bytes4) = method_id("transfer(address,uint256)", output_type=bytes4)
TRANSFER_FROM: constant(bytes4) = method_id(
    "transferFrom(address,address,uint256)", output_type=bytes4
)
APPROVE: constant(bytes4) = method_id("approve(address,uint256)", output_type=bytes4)

ERC165: constant(bytes4) = 0x01ffc9a7
ERC721_RECEIVED: constant(bytes4) = 0x150b7a02
ERC1155_RECEIVED: constant(bytes4) = 0xf23a6e61
ERC1155_BATCH_RECEIVED: constant(bytes4) = 0xbc197c81
ERC1155_RECEIVER: constant(bytes4) = 0x4e2312e0

registry: public(immutable(address))
interpreter: public(immutable(address))


@deploy
def __init__(automation_registry: address, automation_interpreter: address):
    registry = automation_registry
    interpreter = automation_interpreter


# The owner


@external
@payable
def execute(
    to: address, amount: uint256, data: Bytes[MAX_OWNER_CALL_BYTES]
) -> Bytes[types.MAX_CHECK_BYTES]:
    """
    @notice Make any call from this account.
    @return The start of its answer. A revert is passed on.
    """
    errors.require(msg.sender == self.holder(), errors.NOT_THE_OWNER)
    errors.require(len(data) == 0 or to.is_contract, errors.NO_CODE)

    return raw_call(to, data, max_outsize=types.MAX_CHECK_BYTES, value=amount)


# The interpreter, which has checked that each call can get all its gas


@external
@raw_return
def perform(
    to: address, amount: uint256, allowance: uint256, data: Bytes[types.MAX_CALL_BYTES]
) -> Bytes[types.MAX_REPORT_BYTES]:
    """
    @notice Make one of a job's calls.
    @return What is left of `allowance`, or CALL_FAILED, and then the start of the call's answer.
    """
    if msg.sender != interpreter:
        errors.check(errors.NOT_THE_INTERPRETER)

    ok: bool = False
    answer: Bytes[types.MAX_ANSWER_BYTES] = b""
    used: uint256 = msg.gas
    ok, answer = raw_call(
        to,
        data,
        max_outsize=types.MAX_ANSWER_BYTES,
        gas=allowance,
        value=amount,
        revert_on_failure=False,
    )
    used = unsafe_sub(used, msg.gas)

    if ok and len(data) != 0:
        if not to.is_contract:
            return concat(FAILED, errors.NO_CODE)
        is_false: bool = len(answer) != 0 and (
            len(answer) < 32 or extract32(answer, 0) == empty(bytes32)
        )
        if is_false and len(data) >= 4:
            if convert(slice(data, 0, 4), bytes4) in [TRANSFER, TRANSFER_FROM, APPROVE]:
                return concat(FAILED, errors.TRANSFER_FAILED)
    left: uint256 = unsafe_sub(allowance, min(allowance, used)) if ok else types.CALL_FAILED
    return concat(convert(left, bytes32), answer)


@external
@raw_return
def ask(
    checker: address, gasLimit: uint256, data: Bytes[types.MAX_CALL_BYTES]
) -> Bytes[types.MAX_CHECK_BYTES]:
    """
    @notice Call a resolver's check.
    @return Its answer as it came, or nothing if it reverted.
    """
    errors.require(msg.sender == interpreter, errors.NOT_THE_INTERPRETER)

    ok: bool = False
    answer: Bytes[types.MAX_CHECK_BYTES] = b""
    ok, answer = raw_call(
        checker, data, max_outsize=types.MAX_CHECK_BYTES, gas=gasLimit, revert_on_failure=False
    )
    if not ok:
        return b""
    return answer


# The registry. Tokens only ever move between the account and its owner.


@external
def pull(token: Token, amount: uint256):
    """
    @notice Take funds from the owner's approval of this account.
    """
    errors.require(msg.sender == registry, errors.NOT_THE_REGISTRY)
    errors.require(token.address.is_contract, errors.TRANSFER_FAILED)

    moved: bool = extcall token.transferFrom(self.holder(), self, amount, default_return_value=True)
    errors.require(moved, errors.TRANSFER_FAILED)


@external
def sweep(token: Token):
    """
    @notice Send the owner all of a token, or of the native coin for the zero address.
    """
    errors.require(msg.sender == registry, errors.NOT_THE_REGISTRY)

    if token.address == empty(address):
        raw_call(self.holder(), b"", value=self.balance)
        return
    held: uint256 = staticcall token.balanceOf(self)
    if held != 0:
        moved: bool = extcall token.transfer(self.holder(), held, default_return_value=True)
        errors.require(moved, errors.TRANSFER_FAILED)


@external
def sweepPrepaid(jobRegistry: JobRegistry):
    """
    @notice Send the owner this account's prepaid balance for compute jobs.
    """
    errors.require(msg.sender == registry, errors.NOT_THE_REGISTRY)

    held: uint256 = staticcall jobRegistry.balanceOf(self)
    if held != 0:
        extcall jobRegistry.withdraw(self.holder(), held)


# Anyone


@external
def simulate(to: address, gasLimit: uint256, data: Bytes[types.MAX_CALL_BYTES]):
    """
    @notice Make a call and undo it, by reverting with a byte for its success and then its answer.
    """
    ok: bool = False
    answer: Bytes[types.MAX_ANSWER_BYTES] = b""
    ok, answer = raw_call(
        to, data, max_outsize=types.MAX_ANSWER_BYTES, gas=gasLimit, revert_on_failure=False
    )
    raw_revert(concat(x"01" if ok else x"00", answer))


@external
@view
def owner() -> address:
    return self.holder()


@external
@pure
def supportsInterface(interfaceId: bytes4) -> bool:
    return interfaceId in [ERC165, ERC721_RECEIVED, ERC1155_RECEIVER]


@external
@payable
def __default__() -> bytes4:
    """
    @notice Accept native coin, and answer the ERC-721 and ERC-1155 hooks with their own selectors.
    @dev The hooks are here because a declared argument would put a bound on what can be received.
    """
    if len(msg.data) == 0:
        return empty(bytes4)
    selector: bytes4 = convert(slice(msg.data, 0, 4), bytes4)
    assert selector in [ERC721_RECEIVED, ERC1155_RECEIVED, ERC1155_BATCH_RECEIVED]
    return selector


@internal
@view
def holder() -> address:
    # Not `self.code`, which under a proxy is this contract's code and not the account's.
    proxy: address = self
    return convert(convert(slice(proxy.code, PROXY_BYTES, 20), bytes20), address)
