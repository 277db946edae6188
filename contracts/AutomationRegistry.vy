# pragma version 0.4.3
# pragma evm-version cancun
"""
@title AutomationRegistry
@license MIT
@notice The escrow for automations: jobs that make contract calls when their condition holds.

        create ─► Pending ─┬─ execute ───────────► Pending, Executed or Failed
                           ├─ deleteJob, stop ───► Cancelled
                           └─ expiry, evict ─────► Evicted

        Its token balance covers all unspent rewards, held eviction rewards and earnings. It calls
        nothing that an owner chose, and no role can move a job's money.
@dev This file only assembles the modules. Start reading at defining, running and endings.
"""

from .automations.registry import accounts
from .automations.registry import batches
from .automations.registry import defining
from .automations.registry import earnings
from .automations.registry import endings
from .automations.registry import fees
from .automations.registry import ledger
from .automations.registry import running
from .automations.registry import views
from .jobs import token
from .shared import curated
from .shared import errors


interface Wired:
    def registry() -> address: view
    def interpreter() -> address: view


# State and money
initializes: curated
initializes: ledger
initializes: token
initializes: fees[curated := curated]
initializes: earnings[curated := curated, ledger := ledger, token := token]
initializes: accounts[token := token]

# A job's life. (mamushi cannot parse its own wrapping of these lines.)
# fmt: off
initializes: endings[accounts := accounts, earnings := earnings, fees := fees, ledger := ledger]
initializes: running[accounts := accounts, earnings := earnings, endings := endings, ledger := ledger]
initializes: defining[accounts := accounts, fees := fees, ledger := ledger, running := running, token := token]
initializes: batches[earnings := earnings]
initializes: views[accounts := accounts, fees := fees, ledger := ledger]
# fmt: on
exports: (
    defining.__interface__,
    running.__interface__,
    endings.__interface__,
    batches.__interface__,
    views.__interface__,
    accounts.__interface__,
    earnings.__interface__,
    fees.__interface__,
    curated.__interface__,
    token.usdc,
)


@deploy
def __init__(
    interpreter: Wired,
    accountCode: Wired,
    usdc: address,
    jobRegistry: address,
    curation: address,
    treasury: address,
):
    """
    @param interpreter An `AutomationInterpreter` that was given this contract's address.
    @param accountCode An `AutomationAccount` that was given both.
    @param usdc The payment token, with exact transfers.
    @param jobRegistry Where automations post compute jobs.
    """
    errors.require(
        staticcall interpreter.registry() == self
        and staticcall accountCode.registry() == self
        and staticcall accountCode.interpreter() == interpreter.address
        and usdc.is_contract
        and jobRegistry.is_contract,
        errors.WRONG_WIRING,
    )
    curated.__init__(curation)
    ledger.__init__()
    token.__init__(usdc)
    fees.__init__()
    earnings.__init__(treasury)
    accounts.__init__(accountCode.address, jobRegistry)
    running.__init__(interpreter.address)
