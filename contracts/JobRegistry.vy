# pragma version 0.4.3
# pragma evm-version cancun
# pragma optimize codesize
"""
@title JobRegistry
@license MIT
@notice The escrow for compute jobs.

        post ─► Open ─ claim ─► Claimed ─ submitAndSettle ─► Settled
                 │                 └─ fail, reclaim ───────► Cancelled
                 └─ cancel, expiry ────────────────────────► Cancelled

        Authority is a signature, so anyone may relay. No role can move an escrow or a balance.
@dev This file only assembles the modules. Start reading at posting, claiming and exits.
"""

from .jobs import balances
from .jobs import cancelling
from .jobs import claiming
from .jobs import exits
from .jobs import ledger
from .jobs import messages
from .jobs import pages
from .jobs import payouts
from .jobs import posting
from .jobs import pricing
from .jobs import results
from .jobs import roster
from .jobs import rows
from .jobs import settings
from .jobs import token
from .jobs import views
from .providers import IProviderRegistry
from .shared import curated
from .shared import eip712

# Authority
initializes: curated
initializes: eip712
initializes: settings[curated := curated]
initializes: messages[eip712 := eip712]

# State
initializes: pages
initializes: rows[pages := pages]
initializes: results
initializes: ledger
initializes: roster

# Money
initializes: token
initializes: balances[messages := messages, token := token]
initializes: payouts[balances := balances, token := token]

# A job's life. (mamushi cannot parse its own wrapping of these lines.)
# fmt: off
initializes: posting[ledger := ledger, messages := messages, pages := pages, roster := roster, rows := rows, settings := settings, token := token]
initializes: claiming[balances := balances, ledger := ledger, messages := messages, roster := roster, token := token]
initializes: exits[balances := balances, ledger := ledger, messages := messages, pages := pages, payouts := payouts, results := results, roster := roster, settings := settings]
initializes: cancelling[ledger := ledger, messages := messages]
initializes: views[ledger := ledger, results := results]
# fmt: on
exports: (
    posting.__interface__,
    claiming.__interface__,
    exits.__interface__,
    cancelling.__interface__,
    views.__interface__,
    balances.__interface__,
    settings.__interface__,
    curated.__interface__,
    eip712.__interface__,
    messages.__interface__,
    pricing.RATE_SCALE,
    roster.activeJobs,
    roster.registry,
    token.usdc,
)


@deploy
def __init__(registry: IProviderRegistry, usdc: address, curation: address, treasury: address):
    """
    @param registry The provider registry, which must authorise this contract before any claim.
    @param usdc The payment token: ERC-20 with EIP-3009 and exact transfers.
    """
    curated.__init__(curation)
    eip712.__init__("VORQ Jobs")
    settings.__init__(treasury)
    pages.__init__()
    roster.__init__(registry)
    token.__init__(usdc)
