# pragma version 0.4.3
# pragma evm-version cancun
"""
@title DevToken
@license MIT
@notice A stand-in for USDC on development chains: six decimals, EIP-3009, a freeze list and
        a pause. Its deployer mints at will, so it is worth nothing.
@dev Like USDC it keeps the freeze flag in the top bit of the balance, and uses the same revert
     reasons. Unlike USDC it never asks an account's code about a signature (ERC-1271).
"""

from ethereum.ercs import IERC20

from .shared import ecdsa
from .shared import eip712

implements: IERC20

initializes: eip712

exports: (eip712.DOMAIN_SEPARATOR, eip712.eip712Domain)


event AuthorizationUsed:
    authorizer: indexed(address)
    nonce: indexed(bytes32)


event AuthorizationCanceled:
    authorizer: indexed(address)
    nonce: indexed(bytes32)


event Blacklisted:
    account: indexed(address)


event UnBlacklisted:
    account: indexed(address)


event Pause:
    pass


event Unpause:
    pass


struct Authorization:
    payer: address
    payee: address
    amount: uint256
    valid_after: uint256
    valid_before: uint256
    nonce: bytes32


name: public(constant(String[4])) = "USDC"
symbol: public(constant(String[4])) = "USDC"
version: public(constant(String[1])) = eip712.EIP712_VERSION
decimals: public(constant(uint8)) = 6

TRANSFER_WITH_AUTHORIZATION_TYPEHASH: public(constant(bytes32)) = keccak256(
    "TransferWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)
RECEIVE_WITH_AUTHORIZATION_TYPEHASH: public(constant(bytes32)) = keccak256(
    "ReceiveWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)
CANCEL_AUTHORIZATION_TYPEHASH: public(constant(bytes32)) = keccak256(
    "CancelAuthorization(address authorizer,bytes32 nonce)"
)

RECEIVE_WITH_BYTES: constant(Bytes[4]) = method_id(
    "receiveWithAuthorization(address,address,uint256,uint256,uint256,bytes32,bytes)"
)
# Six words, then the offset, the length and three words of a 65-byte signature.
RECEIVE_WITH_BYTES_SIZE: constant(uint256) = 11 * 32
FROZEN: constant(uint256) = 1 << 255

admin: public(immutable(address))

paused: public(bool)
totalSupply: public(uint256)
allowance: public(HashMap[address, HashMap[address, uint256]])
authorizationState: public(HashMap[address, HashMap[bytes32, bool]])
accounts: HashMap[address, uint256]


@deploy
def __init__():
    eip712.__init__(name)
    admin = msg.sender


# Holders


@external
def transfer(to: address, amount: uint256) -> bool:
    self.move(msg.sender, to, amount)
    return True


@external
def transferFrom(owner: address, to: address, amount: uint256) -> bool:
    assert self.accounts[msg.sender] < FROZEN, "Blacklistable: account is blacklisted"
    assert self.allowance[owner][msg.sender] >= amount, "ERC20: transfer amount exceeds allowance"

    self.allowance[owner][msg.sender] -= amount
    self.move(owner, to, amount)
    return True


@external
def approve(spender: address, amount: uint256) -> bool:
    assert not self.paused, "Pausable: paused"

    self.allowance[msg.sender][spender] = amount
    log IERC20.Approval(owner=msg.sender, spender=spender, value=amount)
    return True


# Anyone, with a holder's signature (EIP-3009)


@external
def transferWithAuthorization(
    payer: address,
    payee: address,
    amount: uint256,
    validAfter: uint256,
    validBefore: uint256,
    nonce: bytes32,
    v: uint8,
    r: bytes32,
    s: bytes32,
):
    """
    @notice Make a transfer that `payer` has signed.
    """
    self.spend(
        TRANSFER_WITH_AUTHORIZATION_TYPEHASH,
        Authorization(
            payer=payer,
            payee=payee,
            amount=amount,
            valid_after=validAfter,
            valid_before=validBefore,
            nonce=nonce,
        ),
        ecdsa.Signature(v=v, r=r, s=s),
    )


@external
def receiveWithAuthorization(
    payer: address,
    payee: address,
    amount: uint256,
    validAfter: uint256,
    validBefore: uint256,
    nonce: bytes32,
    v: uint8,
    r: bytes32,
    s: bytes32,
):
    """
    @notice Collect a transfer that `payer` has signed. Only the payee may call.
    """
    self.collect(
        Authorization(
            payer=payer,
            payee=payee,
            amount=amount,
            valid_after=validAfter,
            valid_before=validBefore,
            nonce=nonce,
        ),
        ecdsa.Signature(v=v, r=r, s=s),
    )


@external
def __default__():
    """
    @notice `receiveWithAuthorization` with the signature as `bytes`.
    @dev Vyper has no overloading, so this form is decoded here and the build adds it to the ABI.
    """
    assert slice(msg.data, 0, 4) == RECEIVE_WITH_BYTES, "DevToken: no such function"
    assert len(msg.data) >= 4 + RECEIVE_WITH_BYTES_SIZE, "FiatTokenV2: invalid signature"

    authorization: Authorization = empty(Authorization)
    sig: Bytes[96] = b""
    authorization, sig = abi_decode(
        slice(msg.data, 4, RECEIVE_WITH_BYTES_SIZE), (Authorization, Bytes[96])
    )
    self.collect(authorization, ecdsa.parse(sig))


@external
def cancelAuthorization(authorizer: address, nonce: bytes32, v: uint8, r: bytes32, s: bytes32):
    """
    @notice Use up a nonce, so that no authorization which carries it can be spent.
    """
    assert not self.paused, "Pausable: paused"

    struct_hash: bytes32 = keccak256(abi_encode(CANCEL_AUTHORIZATION_TYPEHASH, authorizer, nonce))
    self.use_nonce(authorizer, nonce, struct_hash, ecdsa.Signature(v=v, r=r, s=s))
    log AuthorizationCanceled(authorizer=authorizer, nonce=nonce)


# The admin


@external
def mint(to: address, amount: uint256):
    self.only_admin()
    assert not self.paused, "Pausable: paused"
    # With the supply below the freeze flag, no balance can reach it.
    assert amount < FROZEN - self.totalSupply, "DevToken: supply is too large"

    self.totalSupply += amount
    self.credit(to, amount)
    log IERC20.Transfer(sender=empty(address), receiver=to, value=amount)


@external
def blacklist(account: address):
    self.only_admin()

    self.accounts[account] |= FROZEN
    log Blacklisted(account=account)


@external
def unBlacklist(account: address):
    self.only_admin()

    self.accounts[account] &= ~FROZEN
    log UnBlacklisted(account=account)


@external
def pause():
    self.only_admin()

    self.paused = True
    log Pause()


@external
def unpause():
    self.only_admin()

    self.paused = False
    log Unpause()


# Views


@external
@view
def balanceOf(account: address) -> uint256:
    return self.accounts[account] & ~FROZEN


@external
@view
def isBlacklisted(account: address) -> bool:
    return self.accounts[account] >= FROZEN


# Internals


@internal
@view
def only_admin():
    assert msg.sender == admin, "DevToken: caller is not the admin"


@internal
def collect(authorization: Authorization, sig: ecdsa.Signature):
    assert msg.sender == authorization.payee, "FiatTokenV2: caller must be the payee"
    self.spend(RECEIVE_WITH_AUTHORIZATION_TYPEHASH, authorization, sig)


@internal
def spend(typehash: bytes32, authorization: Authorization, sig: ecdsa.Signature):
    assert (
        block.timestamp > authorization.valid_after
    ), "FiatTokenV2: authorization is not yet valid"
    assert block.timestamp < authorization.valid_before, "FiatTokenV2: authorization is expired"

    self.use_nonce(
        authorization.payer,
        authorization.nonce,
        keccak256(abi_encode(typehash, authorization)),
        sig,
    )
    log AuthorizationUsed(authorizer=authorization.payer, nonce=authorization.nonce)
    self.move(authorization.payer, authorization.payee, authorization.amount)


@internal
def use_nonce(authorizer: address, nonce: bytes32, struct_hash: bytes32, sig: ecdsa.Signature):
    assert not self.authorizationState[authorizer][
        nonce
    ], "FiatTokenV2: authorization is used or canceled"
    assert ecdsa.signed_by(
        authorizer, eip712.digest(struct_hash), sig
    ), "FiatTokenV2: invalid signature"

    self.authorizationState[authorizer][nonce] = True


@internal
def move(payer: address, payee: address, amount: uint256):
    account: uint256 = self.accounts[payer]
    assert not self.paused, "Pausable: paused"
    assert account < FROZEN, "Blacklistable: account is blacklisted"
    assert account >= amount, "ERC20: transfer amount exceeds balance"

    self.accounts[payer] = account - amount
    self.credit(payee, amount)
    log IERC20.Transfer(sender=payer, receiver=payee, value=amount)


@internal
def credit(payee: address, amount: uint256):
    account: uint256 = self.accounts[payee]
    assert account < FROZEN, "Blacklistable: account is blacklisted"
    assert payee != empty(address), "ERC20: transfer to the zero address"

    self.accounts[payee] = account + amount
