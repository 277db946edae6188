# pragma version 0.4.3
# pragma evm-version cancun
"""
@title ChannelRouter
@license MIT
@notice Ties x402's escrow to the market. It takes each deposit with its gas fee, creates the
        providers' payout contracts, and records a payer's request to close a channel.
@dev It has no owner, and holds no tokens between transactions.
"""

from .channels import errors
from .channels import interfaces
from .channels import types
from .jobs import token
from .shared import ecdsa
from .shared import eip712

initializes: eip712
initializes: token

exports: (eip712.__interface__, token.usdc)


struct Deposit:
    providerId: uint32
    feeBps: uint16
    config: types.ChannelConfig
    amount: uint128
    gasFee: uint128


struct ChannelState:
    balance: uint128
    totalClaimed: uint128
    withdrawAmount: uint128
    withdrawInitiatedAt: uint40
    refundNonce: uint256
    deposits: uint256
    closableAt: uint256


struct PayoutChoice:
    operator: address
    payee: address


event ChannelFunded:
    channelId: indexed(bytes32)
    payer: indexed(address)
    payerAuthorizer: indexed(address)
    deposit: Deposit


event CloseRequested:
    channelId: indexed(bytes32)
    closableAt: uint256


event PayoutCreated:
    providerId: indexed(uint32)
    feeBps: uint16
    payout: address


event PayoutAddressChanged:
    providerId: indexed(uint32)
    payee: address


SPONSOR_DEPOSIT_TYPEHASH: public(constant(bytes32)) = keccak256(
    "SponsorDeposit(bytes32 channelId,uint128 amount,uint128 gasFee,bytes collectorData)"
)
CLOSE_CHANNEL_TYPEHASH: public(constant(bytes32)) = keccak256("CloseChannel(bytes32 channelId)")
SET_PAYOUT_ADDRESS_TYPEHASH: public(constant(bytes32)) = keccak256(
    "SetPayoutAddress(uint32 providerId,address payee,uint256 nonce)"
)

MAX_FEE_BPS: constant(uint16) = 1000
MAX_STATES: constant(uint256) = 256
# Creation code for an ERC-1167 proxy with 26 more bytes of code after it.
PROXY_HEAD: constant(bytes20) = 0x604780600a3d393df3fe363d3d373d3d3d363d73
PROXY_TAIL: constant(bytes15) = 0x5af43d82803e903d91602b57fd5bf3

escrow: public(immutable(interfaces.Escrow))
collector: public(immutable(address))
payoutCode: public(immutable(address))
jobRegistry: public(immutable(interfaces.JobRegistry))
registry: public(immutable(interfaces.ProviderRegistry))

# How many of a channel's deposits have paid a gas fee.
deposits: public(HashMap[bytes32, uint256])
closableAt: public(HashMap[bytes32, uint256])
payoutNonce: public(HashMap[uint32, uint256])
payout_choices: HashMap[uint32, PayoutChoice]
depositing: transient(bytes32)


@deploy
def __init__(
    channelEscrow: interfaces.Escrow,
    erc3009Collector: address,
    payout: address,
    jobs: interfaces.JobRegistry,
):
    eip712.__init__("piecework Channels")
    token.__init__(staticcall jobs.usdc())
    escrow = channelEscrow
    collector = erc3009Collector
    payoutCode = payout
    jobRegistry = jobs
    registry = interfaces.ProviderRegistry(staticcall jobs.registry())


# Deposits


@external
@nonreentrant
def depositWithAuthorization(
    deposit: Deposit, validBefore: uint256, salt: bytes32, signature: Bytes[ecdsa.MAX_BYTES]
):
    """
    @notice Fund a channel and pay the gas fee, on one ERC-3009 signature for their sum.
    @dev The nonce covers the channel and the amount, so the sender can change neither.
    """
    id: bytes32 = self.register(deposit)

    payment: token.Payment = token.Payment(
        payer=deposit.config.payer,
        amount=convert(deposit.amount + deposit.gasFee, uint256),
        valid_before=validBefore,
        nonce=keccak256(abi_encode(id, deposit.amount, salt)),
    )
    token.check(token.pull_authorized(payment, ecdsa.parse(signature)))
    self.forward(id, deposit)


@external
@nonreentrant
def deposit(deposit: Deposit):
    """
    @notice Fund a channel and pay the gas fee out of the caller's approval, as a Safe does.
    """
    errors.require(msg.sender == deposit.config.payer, errors.NOT_THE_PAYER)
    id: bytes32 = self.register(deposit)

    token.check(token.pull_approved(msg.sender, convert(deposit.amount + deposit.gasFee, uint256)))
    self.forward(id, deposit)


@external
@nonreentrant
def sponsorDeposit(
    deposit: Deposit,
    collectorData: Bytes[types.MAX_COLLECTOR_DATA_BYTES],
    operatorSignature: Bytes[ecdsa.MAX_BYTES],
):
    """
    @notice Submit a stock x402 client's deposit, and charge its gas fee to the provider.
    @dev The operator's signature cannot be used twice, because `collectorData` cannot. Anyone who
         sees a first deposit may send it straight to the escrow. An amount of zero then charges the
         fee and records the channel, once.
    """
    id: bytes32 = self.register(deposit)
    message: bytes32 = keccak256(
        abi_encode(
            SPONSOR_DEPOSIT_TYPEHASH, id, deposit.amount, deposit.gasFee, keccak256(collectorData)
        )
    )
    operator: address = staticcall registry.operatorOf(deposit.providerId)
    errors.require(self.is_signed(operator, message, operatorSignature), errors.INVALID_SIGNATURE)

    extcall interfaces.Payout(deposit.config.receiver).chargeGasFee(
        convert(deposit.gasFee, uint256)
    )
    if deposit.amount == 0 and self.deposits[id] == 1 and (staticcall escrow.channels(id))[0] != 0:
        return
    extcall escrow.deposit(deposit.config, deposit.amount, collector, collectorData)


@external
def collect(
    payer: address,
    asset: address,
    amount: uint256,
    channelId: bytes32,
    collectorData: Bytes[types.MAX_COLLECTOR_DATA_BYTES],
):
    """
    @notice Send the escrow the tokens of the deposit that this contract is making.
    """
    errors.require(msg.sender == escrow.address, errors.ONLY_X402_BATCH_SETTLEMENT)
    errors.require(channelId == self.depositing, errors.NOT_DEPOSITING)

    token.check(token.push(msg.sender, amount))


# Closing


@external
def requestClose(config: types.ChannelConfig, signature: Bytes[ecdsa.MAX_BYTES]):
    """
    @notice Let anyone refund a channel through its payout contract, after its `withdrawDelay`.
    @dev The request is permanent. This contract takes no more deposits for the channel.
    @param signature The payer's or its authorizer's. It is ignored if either is the caller.
    """
    id: bytes32 = staticcall escrow.getChannelId(config)
    message: bytes32 = keccak256(abi_encode(CLOSE_CHANNEL_TYPEHASH, id))
    errors.require(
        msg.sender in [config.payer, config.payerAuthorizer]
        or self.is_signed(config.payerAuthorizer, message, signature)
        or self.is_signed(config.payer, message, signature),
        errors.INVALID_SIGNATURE,
    )
    errors.require(self.closableAt[id] == 0, errors.CLOSE_ALREADY_REQUESTED)

    closable_at: uint256 = block.timestamp + convert(config.withdrawDelay, uint256)
    self.closableAt[id] = closable_at
    log CloseRequested(channelId=id, closableAt=closable_at)


# Payouts


@external
def createPayout(providerId: uint32, feeBps: uint16) -> address:
    """
    @notice Create a provider's payout contract for a fee rate, unless it exists, and return it.
    """
    return self.create_payout(providerId, feeBps)


@external
def setPayoutAddress(providerId: uint32, payee: address, signature: Bytes[ecdsa.MAX_BYTES]):
    """
    @notice Send a provider's channel earnings to `payee`. Only the present payee may change it, so
            a stolen operator key cannot. A change of operator makes the new operator the payee.
    @param signature The present payee's. It is ignored if that is the caller.
    """
    # None of these could spend the earnings or name another payee, and the payout contract would
    # take the fee from them again at each `payOut`.
    payout: address = self.payout_of(providerId, staticcall jobRegistry.feeBps())
    errors.require(
        payee not in [empty(address), self, escrow.address, token.usdc, payout],
        errors.INVALID_PAYOUT_ADDRESS,
    )
    present: address = self.payee_of(providerId)
    nonce: uint256 = self.payoutNonce[providerId]
    message: bytes32 = keccak256(abi_encode(SET_PAYOUT_ADDRESS_TYPEHASH, providerId, payee, nonce))
    errors.require(
        msg.sender == present or self.is_signed(present, message, signature),
        errors.INVALID_SIGNATURE,
    )

    self.payoutNonce[providerId] = nonce + 1
    self.payout_choices[providerId] = PayoutChoice(
        operator=staticcall registry.operatorOf(providerId), payee=payee
    )
    log PayoutAddressChanged(providerId=providerId, payee=payee)


# Views


@external
@view
def payoutOf(providerId: uint32, feeBps: uint16) -> address:
    """
    @notice Return the address of a provider's payout contract for a fee rate, created or not.
    """
    return self.payout_of(providerId, feeBps)


@external
@view
def payoutAddressOf(providerId: uint32) -> address:
    """
    @notice Return where a provider's channel earnings go.
    """
    return self.payee_of(providerId)


@external
@view
def channelStates(channelIds: DynArray[bytes32, MAX_STATES]) -> DynArray[ChannelState, MAX_STATES]:
    """
    @notice Return all that the escrow and this contract hold on each channel, in one call.
    """
    states: DynArray[ChannelState, MAX_STATES] = []
    for id: bytes32 in channelIds:
        state: ChannelState = empty(ChannelState)
        state.balance, state.totalClaimed = staticcall escrow.channels(id)
        state.withdrawAmount, state.withdrawInitiatedAt = staticcall escrow.pendingWithdrawals(id)
        state.refundNonce = staticcall escrow.refundNonce(id)
        state.deposits = self.deposits[id]
        state.closableAt = self.closableAt[id]
        states.append(state)
    return states


@internal
def register(deposit: Deposit) -> bytes32:
    """
    @notice Check that a deposit is for a channel of this market, and record it.
    @return The channel's id.
    """
    config: types.ChannelConfig = deposit.config
    payout: address = self.create_payout(deposit.providerId, deposit.feeBps)
    errors.require(
        config.receiver == payout and config.receiverAuthorizer == payout, errors.WRONG_RECEIVER
    )
    errors.require(config.token == token.usdc, errors.WRONG_TOKEN)
    # Without one the payer's own account signs vouchers, and it could gain code that voids them.
    errors.require(config.payerAuthorizer != empty(address), errors.NO_PAYER_AUTHORIZER)
    errors.require(deposit.gasFee >= staticcall jobRegistry.gasFee(), errors.GAS_FEE_TOO_LOW)
    id: bytes32 = staticcall escrow.getChannelId(config)
    errors.require(self.closableAt[id] == 0, errors.CLOSE_ALREADY_REQUESTED)
    # A channel keeps the rate that it was opened at, so only its first deposit is held to it.
    errors.require(
        self.deposits[id] != 0 or deposit.feeBps == staticcall jobRegistry.feeBps(),
        errors.WRONG_FEE_RATE,
    )

    self.deposits[id] += 1
    log ChannelFunded(
        channelId=id, payer=config.payer, payerAuthorizer=config.payerAuthorizer, deposit=deposit
    )
    return id


@internal
def forward(id: bytes32, deposit: Deposit):
    """
    @notice Pass the tokens that were just pulled to the treasury and the escrow.
    """
    if deposit.gasFee != 0:
        token.check(token.push(staticcall jobRegistry.treasury(), convert(deposit.gasFee, uint256)))
    self.depositing = id
    extcall escrow.deposit(deposit.config, deposit.amount, self, b"")
    self.depositing = empty(bytes32)


@internal
def create_payout(provider_id: uint32, fee_bps: uint16) -> address:
    payout: address = self.payout_of(provider_id, fee_bps)
    if not payout.is_contract:
        _: address = staticcall registry.operatorOf(provider_id)  # reverts for an unknown id
        errors.require(fee_bps <= MAX_FEE_BPS, errors.FEE_TOO_HIGH)
        payout = raw_create(self.payout_init_code(provider_id, fee_bps), salt=empty(bytes32))
        log PayoutCreated(providerId=provider_id, feeBps=fee_bps, payout=payout)
    return payout


@internal
@view
def payout_of(provider_id: uint32, fee_bps: uint16) -> address:
    code_hash: bytes32 = keccak256(self.payout_init_code(provider_id, fee_bps))
    digest: bytes32 = keccak256(concat(0xff, convert(self, bytes20), empty(bytes32), code_hash))
    return convert(convert(digest, uint256) & (2**160 - 1), address)


@internal
@view
def payout_init_code(provider_id: uint32, fee_bps: uint16) -> Bytes[81]:
    return concat(
        PROXY_HEAD,
        convert(payoutCode, bytes20),
        PROXY_TAIL,
        convert(self, bytes20),
        convert(provider_id, bytes4),
        convert(fee_bps, bytes2),
    )


@internal
@view
def payee_of(provider_id: uint32) -> address:
    operator: address = staticcall registry.operatorOf(provider_id)
    choice: PayoutChoice = self.payout_choices[provider_id]
    return choice.payee if choice.operator == operator else operator


@internal
@view
def is_signed(signer: address, message: bytes32, signature: Bytes[ecdsa.MAX_BYTES]) -> bool:
    return ecdsa.signed_by(signer, eip712.digest(message), ecdsa.parse(signature))
