# pragma version 0.4.3
# pragma evm-version cancun
"""
@title ChannelEscrow
@license MIT
@notice Payment channels with the interface of x402's `batch-settlement`. A payer deposits once, and
        then signs vouchers for a growing total. The receiver claims the latest when it likes.
@dev No owner, fee, pause or upgrade, and no constructor, so the code works at any address. A token
     must move exactly the amount asked, and must not rebase.
"""

from ethereum.ercs import IERC20

from .channels import digests
from .channels import erc20
from .channels import errors
from .channels import signatures
from .channels import types

exports: digests.__interface__


interface Collector:
    def collect(
        payer: address,
        token: address,
        amount: uint256,
        channelId: bytes32,
        collectorData: Bytes[types.MAX_COLLECTOR_DATA_BYTES],
    ): nonpayable


event ChannelCreated:
    channelId: indexed(bytes32)
    config: types.ChannelConfig


event ChannelClosed:
    channelId: indexed(bytes32)
    config: types.ChannelConfig


event Deposited:
    channelId: indexed(bytes32)
    sender: indexed(address)
    amount: uint128
    newBalance: uint128


event Claimed:
    channelId: indexed(bytes32)
    sender: indexed(address)
    claimAmount: uint128
    newTotalClaimed: uint128


event Refunded:
    channelId: indexed(bytes32)
    sender: indexed(address)
    amount: uint128


event Settled:
    receiver: indexed(address)
    token: indexed(address)
    sender: indexed(address)
    amount: uint128


event WithdrawInitiated:
    channelId: indexed(bytes32)
    amount: uint128
    finalizeAfter: uint40


event WithdrawFinalized:
    channelId: indexed(bytes32)
    sender: indexed(address)
    amount: uint128


MIN_WITHDRAW_DELAY: public(constant(uint40)) = 900
MAX_WITHDRAW_DELAY: public(constant(uint40)) = 2_592_000

# A larger claim is sent outside `multicall`, where it pays for no unused memory.
MAX_PARTS: constant(uint256) = 8
MAX_PART_BYTES: constant(uint256) = 2048
MAX_RESULT_BYTES: constant(uint256) = 512

refundNonce: public(HashMap[bytes32, uint256])
# Each of these words packs the pair that its view returns.
channel_words: HashMap[bytes32, uint256]
withdrawal_words: HashMap[bytes32, uint256]
receiver_words: HashMap[address, HashMap[address, uint256]]
# `@nonreentrant` reverts with no data, and x402 names an error.
is_locked: transient(bool)


# Anyone


@external
def deposit(
    config: types.ChannelConfig,
    amount: uint128,
    collector: address,
    collectorData: Bytes[types.MAX_COLLECTOR_DATA_BYTES],
):
    """
    @notice Add `amount` to a channel's balance. `collector` must send the tokens when asked.
    """
    self.lock()
    parties: address[4] = [config.payer, config.receiver, config.receiverAuthorizer, config.token]
    errors.require(empty(address) not in parties, errors.INVALID_CHANNEL)
    errors.require(
        config.withdrawDelay >= MIN_WITHDRAW_DELAY and config.withdrawDelay <= MAX_WITHDRAW_DELAY,
        errors.WITHDRAW_DELAY_OUT_OF_RANGE,
    )
    errors.require(amount != 0, errors.ZERO_DEPOSIT)
    errors.require(collector != empty(address), errors.INVALID_COLLECTOR)
    id: bytes32 = digests.channel_id(config)
    balance: uint128 = 0
    claimed: uint128 = 0
    balance, claimed = self.unpack(self.channel_words[id])
    errors.require(amount <= max_value(uint128) - balance, errors.DEPOSIT_OVERFLOW)

    self.channel_words[id] = self.pack(balance + amount, claimed)

    tokens: uint256 = convert(amount, uint256)
    expected: uint256 = tokens + staticcall IERC20(config.token).balanceOf(self)
    extcall Collector(collector).collect(config.payer, config.token, tokens, id, collectorData)
    errors.require(
        staticcall IERC20(config.token).balanceOf(self) == expected,
        errors.DEPOSIT_COLLECTION_FAILED,
    )
    # The claims never pass the balance, so they are zero too.
    if balance == 0:
        log ChannelCreated(channelId=id, config=config)
    log Deposited(channelId=id, sender=msg.sender, amount=amount, newBalance=balance + amount)
    self.unlock()


@external
def claimWithSignature(
    voucherClaims: DynArray[types.VoucherClaim, types.MAX_CLAIMS],
    authorizerSignature: Bytes[types.MAX_SIGNATURE_BYTES],
):
    """
    @notice Claim vouchers on the signature of their channels' `receiverAuthorizer`.
    """
    self.lock()
    errors.require(len(voucherClaims) != 0, errors.EMPTY_BATCH)
    ids: DynArray[bytes32, types.MAX_CLAIMS] = []
    entries: DynArray[bytes32, types.MAX_CLAIMS] = []
    for row: types.VoucherClaim in voucherClaims:
        id: bytes32 = digests.channel_id(row.voucher.channel)
        ids.append(id)
        entries.append(digests.claim_entry(id, row))
    authorizer: address = voucherClaims[0].voucher.channel.receiverAuthorizer
    signatures.require_account(authorizer, digests.claim_batch(entries), authorizerSignature)

    for i: uint256 in range(len(ids), bound=types.MAX_CLAIMS):
        errors.require(
            voucherClaims[i].voucher.channel.receiverAuthorizer == authorizer,
            errors.NOT_RECEIVER_AUTHORIZER,
        )
        self.apply_claim(ids[i], voucherClaims[i])
    self.unlock()


@external
def refundWithSignature(
    config: types.ChannelConfig,
    amount: uint128,
    nonce: uint256,
    receiverAuthorizerSignature: Bytes[types.MAX_SIGNATURE_BYTES],
):
    """
    @notice Return up to `amount` to the payer, on the signature of the `receiverAuthorizer`.
    """
    self.lock()
    id: bytes32 = digests.channel_id(config)
    errors.require(nonce == self.refundNonce[id], errors.INVALID_REFUND_NONCE)
    signatures.require_account(
        config.receiverAuthorizer, digests.refund(id, nonce, amount), receiverAuthorizerSignature
    )

    self.apply_refund(id, config, amount)
    self.unlock()


@external
def settle(receiver: address, token: address):
    """
    @notice Pay `receiver` what it has claimed in `token`, over all of its channels.
    """
    self.lock()
    claimed: uint128 = 0
    settled: uint128 = 0
    claimed, settled = self.unpack(self.receiver_words[receiver][token])
    if claimed != settled:
        self.receiver_words[receiver][token] = self.pack(claimed, claimed)

        erc20.transfer(token, receiver, convert(claimed - settled, uint256))
        log Settled(receiver=receiver, token=token, sender=msg.sender, amount=claimed - settled)
    self.unlock()


@external
def multicall(
    data: DynArray[Bytes[MAX_PART_BYTES], MAX_PARTS]
) -> DynArray[Bytes[MAX_RESULT_BYTES], MAX_PARTS]:
    """
    @notice Make several calls to this contract as the sender. One that reverts undoes them all.
    """
    results: DynArray[Bytes[MAX_RESULT_BYTES], MAX_PARTS] = []
    for part: Bytes[MAX_PART_BYTES] in data:
        returned: bool = False
        result: Bytes[MAX_RESULT_BYTES] = b""
        returned, result = raw_call(
            self,
            part,
            max_outsize=MAX_RESULT_BYTES,
            is_delegate_call=True,
            revert_on_failure=False,
        )
        if not returned:
            errors.require(len(result) != 0, errors.FAILED_CALL)
            raw_revert(result)
        results.append(result)
    return results


# The receiver, or its authorizer


@external
def claim(voucherClaims: DynArray[types.VoucherClaim, types.MAX_CLAIMS]):
    """
    @notice Claim vouchers. No tokens move until `settle`.
    """
    self.lock()
    errors.require(len(voucherClaims) != 0, errors.EMPTY_BATCH)
    for row: types.VoucherClaim in voucherClaims:
        errors.require(
            msg.sender in [row.voucher.channel.receiver, row.voucher.channel.receiverAuthorizer],
            errors.NOT_AUTHORIZED_TO_CLAIM,
        )
        self.apply_claim(digests.channel_id(row.voucher.channel), row)
    self.unlock()


@external
def refund(config: types.ChannelConfig, amount: uint128):
    """
    @notice Return up to `amount` to the payer. Whatever is unclaimed can go, earned or not.
    """
    self.lock()
    errors.require(
        msg.sender in [config.receiver, config.receiverAuthorizer], errors.NOT_AUTHORIZED_TO_REFUND
    )

    self.apply_refund(digests.channel_id(config), config, amount)
    self.unlock()


# The payer, or its authorizer


@external
def initiateWithdraw(config: types.ChannelConfig, amount: uint128):
    """
    @notice Start a withdrawal. The receiver has `withdrawDelay` seconds to claim first.
    """
    self.lock()
    errors.require(msg.sender in [config.payer, config.payerAuthorizer], errors.INVALID_CHANNEL)
    errors.require(amount != 0, errors.NOTHING_TO_WITHDRAW)
    id: bytes32 = digests.channel_id(config)
    errors.require(self.withdrawal_words[id] == 0, errors.WITHDRAWAL_ALREADY_PENDING)
    errors.require(amount <= self.unclaimed(id), errors.WITHDRAW_AMOUNT_EXCEEDS_AVAILABLE)

    self.withdrawal_words[id] = self.pack(amount, convert(block.timestamp, uint128))
    log WithdrawInitiated(
        channelId=id,
        amount=amount,
        finalizeAfter=convert(block.timestamp, uint40) + config.withdrawDelay,
    )
    self.unlock()


@external
def finalizeWithdraw(config: types.ChannelConfig):
    """
    @notice Pay the payer its pending withdrawal, or as much of it as is still unclaimed.
    """
    self.lock()
    errors.require(
        msg.sender in [config.payer, config.payerAuthorizer],
        errors.NOT_AUTHORIZED_TO_FINALIZE_WITHDRAW,
    )
    id: bytes32 = digests.channel_id(config)
    pending: uint128 = 0
    initiated_at: uint128 = 0
    pending, initiated_at = self.unpack(self.withdrawal_words[id])
    errors.require(pending != 0, errors.WITHDRAWAL_NOT_PENDING)
    errors.require(
        block.timestamp >= convert(initiated_at + convert(config.withdrawDelay, uint128), uint256),
        errors.WITHDRAW_DELAY_NOT_ELAPSED,
    )

    amount: uint128 = min(pending, self.unclaimed(id))
    self.withdrawal_words[id] = 0
    log WithdrawFinalized(channelId=id, sender=msg.sender, amount=amount)

    self.return_to_payer(id, config, amount)
    self.unlock()


# Views


@external
@view
def channels(channelId: bytes32) -> (uint128, uint128):
    """
    @notice Return a channel's balance and its total claimed. Claims do not lower the balance.
    """
    return self.unpack(self.channel_words[channelId])


@external
@view
def pendingWithdrawals(channelId: bytes32) -> (uint128, uint40):
    """
    @notice Return a pending withdrawal's amount and the time of its start, or zeros.
    """
    amount: uint128 = 0
    initiated_at: uint128 = 0
    amount, initiated_at = self.unpack(self.withdrawal_words[channelId])
    return amount, convert(initiated_at, uint40)


@external
@view
def receivers(receiver: address, token: address) -> (uint128, uint128):
    """
    @notice Return what a receiver has claimed in all, and how much of that it has been paid.
    """
    return self.unpack(self.receiver_words[receiver][token])


@internal
def apply_claim(id: bytes32, row: types.VoucherClaim):
    balance: uint128 = 0
    claimed: uint128 = 0
    balance, claimed = self.unpack(self.channel_words[id])
    if row.totalClaimed <= claimed:
        return
    config: types.ChannelConfig = row.voucher.channel
    errors.require(row.totalClaimed <= row.voucher.maxClaimableAmount, errors.CLAIM_EXCEEDS_CEILING)
    errors.require(row.totalClaimed <= balance, errors.CLAIM_EXCEEDS_BALANCE)
    digest: bytes32 = digests.voucher(id, row.voucher.maxClaimableAmount)
    if config.payerAuthorizer == empty(address):
        signatures.require_account(config.payer, digest, row.signature)
    else:
        signatures.require_key(config.payerAuthorizer, digest, row.signature)

    amount: uint128 = row.totalClaimed - claimed
    earned: uint128 = 0
    settled: uint128 = 0
    earned, settled = self.unpack(self.receiver_words[config.receiver][config.token])
    self.channel_words[id] = self.pack(balance, row.totalClaimed)
    self.receiver_words[config.receiver][config.token] = self.pack(earned + amount, settled)
    log Claimed(
        channelId=id, sender=msg.sender, claimAmount=amount, newTotalClaimed=row.totalClaimed
    )


@internal
def apply_refund(id: bytes32, config: types.ChannelConfig, asked: uint128):
    errors.require(asked != 0, errors.ZERO_REFUND)

    self.refundNonce[id] += 1
    amount: uint128 = min(asked, self.unclaimed(id))
    if amount == 0:
        return
    pending: uint128 = 0
    initiated_at: uint128 = 0
    pending, initiated_at = self.unpack(self.withdrawal_words[id])
    self.withdrawal_words[id] = self.pack(pending - amount, initiated_at) if pending > amount else 0
    log Refunded(channelId=id, sender=msg.sender, amount=amount)

    self.return_to_payer(id, config, amount)


@internal
def return_to_payer(id: bytes32, config: types.ChannelConfig, amount: uint128):
    balance: uint128 = 0
    claimed: uint128 = 0
    balance, claimed = self.unpack(self.channel_words[id])
    self.channel_words[id] = self.pack(balance - amount, claimed)
    if balance == amount:
        log ChannelClosed(channelId=id, config=config)

    if amount != 0:
        erc20.transfer(config.token, config.payer, convert(amount, uint256))


@internal
@view
def unclaimed(id: bytes32) -> uint128:
    balance: uint128 = 0
    claimed: uint128 = 0
    balance, claimed = self.unpack(self.channel_words[id])
    return balance - claimed


@internal
def lock():
    errors.require(not self.is_locked, errors.REENTRANCY_GUARD_REENTRANT_CALL)
    self.is_locked = True


@internal
def unlock():
    self.is_locked = False


@internal
@pure
def pack(low: uint128, high: uint128) -> uint256:
    return convert(high, uint256) << 128 | convert(low, uint256)


@internal
@pure
def unpack(word: uint256) -> (uint128, uint128):
    return convert(word & (2**128 - 1), uint128), convert(word >> 128, uint128)
