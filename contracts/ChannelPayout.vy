# pragma version 0.4.3
# pragma evm-version cancun
"""
@title ChannelPayout
@license MIT
@notice The `receiver` and `receiverAuthorizer` of one provider's channels. It accepts the signature
        of the provider's present operator, and splits what is claimed with the treasury.
@dev Each provider has a minimal proxy to this code for each fee rate. The proxy's code ends with
     the router's address, the provider's id and the rate, so none of them can change.
"""

from ethereum.ercs import IERC20

from .channels import errors
from .channels import interfaces
from .channels import types
from .jobs import token
from .shared import ecdsa

initializes: token

exports: token.usdc


event PaidOut:
    payee: indexed(address)
    amount: uint256


BASIS_POINTS: constant(uint256) = 10_000
ERC1271_MAGIC_VALUE: constant(bytes4) = 0x1626ba7e
PROXY_BYTES: constant(uint256) = 45

escrow: public(immutable(interfaces.Escrow))
jobRegistry: public(immutable(interfaces.JobRegistry))
registry: public(immutable(interfaces.ProviderRegistry))

# The gas fees of sponsored deposits, which come out of the provider's next earnings.
gasFeesOwed: public(uint256)
# Shares that the token would not transfer, as to a frozen address. Each `payOut` tries again.
heldForTreasury: public(uint256)
heldForProvider: public(uint256)


@deploy
def __init__(channelEscrow: interfaces.Escrow, jobs: interfaces.JobRegistry):
    escrow = channelEscrow
    jobRegistry = jobs
    registry = interfaces.ProviderRegistry(staticcall jobs.registry())
    token.__init__(staticcall jobs.usdc())


@external
@nonreentrant
def payOut():
    """
    @notice Settle what has been claimed, and pay the treasury and the provider. Anyone may call.
    @dev A voucher includes the fee, so the treasury's part is `bps / (10,000 + bps)`, rounded down.
    """
    extcall escrow.settle(self, token.usdc)
    held: uint256 = self.heldForTreasury + self.heldForProvider
    earned: uint256 = staticcall IERC20(token.usdc).balanceOf(self) - held
    gas_fees: uint256 = min(earned, self.gasFeesOwed)
    bps: uint256 = convert(self.fee_bps(), uint256)
    fees: uint256 = gas_fees + (earned - gas_fees) * bps // (BASIS_POINTS + bps)

    self.gasFeesOwed -= gas_fees

    treasury: address = staticcall jobRegistry.treasury()
    payee: address = staticcall self.router_of().payoutAddressOf(self.provider_id())
    self.heldForTreasury = self.try_to_pay(treasury, self.heldForTreasury + fees)
    self.heldForProvider = self.try_to_pay(payee, self.heldForProvider + earned - fees)


@external
def close(config: types.ChannelConfig):
    """
    @notice Refund all that is unclaimed, once the delay after `requestClose` has passed. Anyone
            may call, so the payer needs no native currency.
    """
    id: bytes32 = staticcall escrow.getChannelId(config)
    closable_at: uint256 = staticcall self.router_of().closableAt(id)
    errors.require(closable_at != 0, errors.CLOSE_NOT_REQUESTED)
    errors.require(block.timestamp >= closable_at, errors.CLOSE_DELAY_NOT_ELAPSED)

    extcall escrow.refund(config, max_value(uint128))


@external
def chargeGasFee(amount: uint256):
    """
    @notice Take a sponsored deposit's gas fee out of the provider's next earnings.
    """
    errors.require(msg.sender == self.router_of().address, errors.NOT_THE_ROUTER)

    self.gasFeesOwed += amount


@external
@view
def isValidSignature(digest: bytes32, signature: Bytes[ecdsa.MAX_BYTES]) -> bytes4:
    """
    @notice Tell the escrow whether the provider's operator signed `digest` (ERC-1271).
    @dev Nobody else is told so. USDC accepts ERC-1271 too, and the operator could otherwise sign
         away this contract's tokens.
    """
    operator: address = staticcall registry.operatorOf(self.provider_id())
    if msg.sender == escrow.address and ecdsa.signed_by(operator, digest, ecdsa.parse(signature)):
        return ERC1271_MAGIC_VALUE
    return empty(bytes4)


@external
@view
def terms() -> (address, uint32, uint16):
    """
    @notice Return the router, the provider's id, and the fee in basis points.
    """
    return self.router_of().address, self.provider_id(), self.fee_bps()


@internal
def try_to_pay(payee: address, amount: uint256) -> uint256:
    """
    @return What is left unpaid.
    """
    if amount == 0 or len(token.push(payee, amount)) != 0:
        return amount
    log PaidOut(payee=payee, amount=amount)
    return 0


@internal
@view
def router_of() -> interfaces.Router:
    proxy: address = self  # `self.code` would be the shared code
    return interfaces.Router(convert(convert(slice(proxy.code, PROXY_BYTES, 20), bytes20), address))


@internal
@view
def provider_id() -> uint32:
    proxy: address = self
    return convert(slice(proxy.code, PROXY_BYTES + 20, 4), uint32)


@internal
@view
def fee_bps() -> uint16:
    proxy: address = self
    return convert(slice(proxy.code, PROXY_BYTES + 24, 2), uint16)
