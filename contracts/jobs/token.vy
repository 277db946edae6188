# pragma version 0.4.3
"""
@title Token
@notice Every call to the payment token. A call that moves money returns the token's refusal,
        empty if the money moved, and leaves it to the caller whether to revert.
@dev The token must move exactly the amount asked, and move nothing when it refuses.
"""

from ..shared import ecdsa
from ..shared import errors


interface HasDomain:
    def DOMAIN_SEPARATOR() -> bytes32: view


# An EIP-3009 ReceiveWithAuthorization to this contract that is valid from the start of time.
struct Payment:
    payer: address
    amount: uint256
    valid_before: uint256
    nonce: bytes32


RECEIVE_TYPEHASH: constant(bytes32) = keccak256(
    "ReceiveWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)

MAX_REASON_BYTES: constant(uint256) = 256
MAX_CALL_BYTES: constant(uint256) = 4 + 9 * 32

usdc: public(immutable(address))


@deploy
def __init__(token: address):
    usdc = token


@internal
@view
def is_authorized(payment: Payment, sig: ecdsa.Signature) -> bool:
    struct_hash: bytes32 = keccak256(
        abi_encode(
            RECEIVE_TYPEHASH,
            payment.payer,
            self,
            payment.amount,
            empty(uint256),
            payment.valid_before,
            payment.nonce,
        )
    )
    domain: bytes32 = staticcall HasDomain(usdc).DOMAIN_SEPARATOR()
    return ecdsa.signed_by(payment.payer, keccak256(concat(x"1901", domain, struct_hash)), sig)


@internal
def pull_authorized(payment: Payment, sig: ecdsa.Signature) -> Bytes[MAX_REASON_BYTES]:
    return self.attempt(
        abi_encode(
            payment.payer,
            self,
            payment.amount,
            empty(uint256),
            payment.valid_before,
            payment.nonce,
            sig,
            method_id=method_id(
                "receiveWithAuthorization(address,address,uint256,uint256,uint256,bytes32,uint8,bytes32,bytes32)"
            ),
        )
    )


@internal
def pull_approved(payer: address, amount: uint256) -> Bytes[MAX_REASON_BYTES]:
    return self.attempt(
        abi_encode(
            payer, self, amount, method_id=method_id("transferFrom(address,address,uint256)")
        )
    )


@internal
def push(payee: address, amount: uint256) -> Bytes[MAX_REASON_BYTES]:
    return self.attempt(abi_encode(payee, amount, method_id=method_id("transfer(address,uint256)")))


@internal
@pure
def check(reason: Bytes[MAX_REASON_BYTES]):
    """
    @notice Revert with `reason`, unless it is empty.
    """
    if len(reason) != 0:
        raw_revert(reason)


@internal
def attempt(call: Bytes[MAX_CALL_BYTES]) -> Bytes[MAX_REASON_BYTES]:
    """
    @return Nothing, or a reason that starts with a selector other than zero.
    """
    gas_before: uint256 = msg.gas
    returned: bool = False
    answer: Bytes[MAX_REASON_BYTES] = b""
    returned, answer = raw_call(usdc, call, max_outsize=MAX_REASON_BYTES, revert_on_failure=False)

    if returned:
        if len(answer) == 0 and usdc.is_contract:
            return b""
        if len(answer) >= 32 and extract32(answer, 0) != empty(bytes32):
            return b""

    # Running out of gas is no refusal, or whoever sets the gas limit would choose the outcome.
    # Each frame above the one that ran dry keeps 1/64 of its gas (EIP-150), so less than 1/8 comes
    # back even through a proxy and libraries, up to eight calls deep.
    errors.require(msg.gas > gas_before // 8, errors.TOKEN_OUT_OF_GAS)

    if returned or len(answer) < 4 or convert(slice(answer, 0, 4), bytes4) == errors.OK:
        return errors.as_bytes(errors.TRANSFER_FAILED)
    return answer
