# pragma version 0.4.3
"""
@title Accounts
@notice Where accounts are, which job has one of its own, and what goes into it and comes back.
"""

from ...jobs import token
from ...shared import errors
from .. import types

uses: token


interface Account:
    def pull(asset: address, amount: uint256): nonpayable


struct Fund:
    token: address
    amount: uint256


struct Holdings:
    account: address
    tokens: DynArray[address, types.MAX_HOLDINGS]
    compute_jobs: DynArray[bytes32, types.MAX_HOLDINGS]


event AccountOpened:
    owner: indexed(address)
    account: address
    salt: bytes32


event Funded:
    id: indexed(uint256)
    token: address
    amount: uint256


event ComputeListed:
    id: indexed(uint256)
    jobId: indexed(bytes32)


event SweepFailed:
    id: indexed(uint256)
    token: address


event Swept:
    id: indexed(uint256)
    waiting: bool


# ERC-1167 on either side of the address that it delegates to, after init code that returns it.
PROXY_HEAD: constant(bytes20) = 0x604180600a3d393df3fe363d3d373d3d3d363d73
PROXY_TAIL: constant(bytes15) = 0x5af43d82803e903d91602b57fd5bf3

NATIVE: constant(address) = empty(address)
SWEEP_GAS: constant(uint256) = 250_000

# In `getJob`'s answer: where `found` and `state` are, and the first state of a job that has ended.
FOUND: constant(uint256) = 32
STATE: constant(uint256) = 32 * 5
SETTLED: constant(uint256) = 2

accountCode: public(immutable(address))
jobRegistry: public(immutable(address))

jobOfAccount: public(HashMap[address, uint256])
holdings: HashMap[uint256, Holdings]


@deploy
def __init__(account_code: address, job_registry: address):
    accountCode = account_code
    jobRegistry = job_registry


@external
def openAccount(owner: address, salt: bytes32) -> address:
    """
    @notice Deploy an account, if it has no code yet, so that its owner can call through it.
    """
    return self.open(owner, salt)


@external
@view
def accountOf(owner: address, salt: bytes32) -> address:
    return self.address_of(owner, salt)


@external
@view
def holdingsOf(
    id: uint256,
) -> (DynArray[address, types.MAX_HOLDINGS], DynArray[bytes32, types.MAX_HOLDINGS]):
    """
    @return The tokens that a sweep returns, and the compute jobs that it waits for.
    """
    return self.holdings[id].tokens, self.holdings[id].compute_jobs


@internal
@view
def init_code(owner: address) -> Bytes[75]:
    return concat(PROXY_HEAD, convert(accountCode, bytes20), PROXY_TAIL, convert(owner, bytes20))


@internal
@view
def address_of(owner: address, salt: bytes32) -> address:
    digest: bytes32 = keccak256(
        concat(0xff, convert(self, bytes20), salt, keccak256(self.init_code(owner)))
    )
    return convert(convert(digest, uint256) & (2**160 - 1), address)


@internal
@view
def of_job(id: uint256, owner: address, has_own: bool) -> address:
    return self.holdings[id].account if has_own else self.address_of(owner, empty(bytes32))


@internal
def open(owner: address, salt: bytes32) -> address:
    account: address = self.address_of(owner, salt)
    if not account.is_contract:
        account = raw_create(self.init_code(owner), salt=salt)
        log AccountOpened(owner=owner, account=account, salt=salt)
    return account


@internal
def assign(id: uint256, account: address):
    errors.require(self.jobOfAccount[account] == 0, errors.ACCOUNT_IN_USE)
    self.jobOfAccount[account] = id
    self.holdings[id].account = account


@internal
@payable
def fund(
    id: uint256,
    funds: DynArray[Fund, types.MAX_HOLDINGS],
    compute_jobs: DynArray[bytes32, types.MAX_HOLDINGS],
):
    """
    @notice Move the caller's funds and coin into the job's own account, and list what to return.
    @dev The account pulls any token but ours, so that the registry calls nothing that an owner chose.
    """
    account: address = self.holdings[id].account
    for job_id: bytes32 in compute_jobs:
        if job_id not in self.holdings[id].compute_jobs:
            errors.require(
                len(self.holdings[id].compute_jobs) < types.MAX_HOLDINGS, errors.TOO_MANY_TOKENS
            )
            self.holdings[id].compute_jobs.append(job_id)
            log ComputeListed(id=id, jobId=job_id)
    if msg.value != 0:
        log Funded(id=id, token=NATIVE, amount=msg.value)
        raw_call(account, b"", value=msg.value)

    for entry: Fund in funds:
        errors.require(entry.token.is_contract, errors.NO_CODE)
        if entry.token not in self.holdings[id].tokens:
            errors.require(
                len(self.holdings[id].tokens) < types.MAX_HOLDINGS, errors.TOO_MANY_TOKENS
            )
            self.holdings[id].tokens.append(entry.token)
        log Funded(id=id, token=entry.token, amount=entry.amount)

        if entry.amount == 0:
            continue
        if entry.token == token.usdc:
            transfer: Bytes[100] = abi_encode(
                msg.sender,
                account,
                entry.amount,
                method_id=method_id("transferFrom(address,address,uint256)"),
            )
            token.check(token.attempt(transfer))
        else:
            extcall Account(account).pull(entry.token, entry.amount)


@internal
def sweep(id: uint256) -> bool:
    """
    @notice Return what the job's own account holds. Nothing that a token or the owner does can
            make this revert.
    @return Whether the prepaid balance stays, because a compute job may still need it.
    """
    held: Holdings = self.holdings[id]
    if held.account.balance != 0:
        self.try_sweep(id, held.account, method_id("sweep(address)", output_type=bytes4), NATIVE)
    for asset: address in held.tokens:
        self.try_sweep(id, held.account, method_id("sweep(address)", output_type=bytes4), asset)

    waiting: bool = False
    for job_id: bytes32 in held.compute_jobs:
        waiting = waiting or self.is_running(job_id)
    if len(held.compute_jobs) != 0 and not waiting:
        self.try_sweep(
            id, held.account, method_id("sweepPrepaid(address)", output_type=bytes4), jobRegistry
        )
    log Swept(id=id, waiting=waiting)
    return waiting


@internal
def try_sweep(id: uint256, account: address, selector: bytes4, asset: address):
    # With less, whoever sets the gas limit could make a sweep fail.
    errors.require(msg.gas >= SWEEP_GAS + SWEEP_GAS // 63 + 5_000, errors.OUT_OF_GAS)
    call: Bytes[36] = concat(selector, convert(asset, bytes32))
    if not raw_call(account, call, gas=SWEEP_GAS, revert_on_failure=False):
        log SweepFailed(id=id, token=asset)


@internal
@view
def is_running(job_id: bytes32) -> bool:
    job: Bytes[STATE + 32] = raw_call(
        jobRegistry,
        abi_encode(job_id, method_id=method_id("getJob(bytes32)")),
        max_outsize=STATE + 32,
        is_static_call=True,
    )
    found: bool = extract32(job, FOUND) != empty(bytes32)
    return found and extract32(job, STATE, output_type=uint256) < SETTLED
