"""Readable messages for the automation registry's reverts."""

from piecework.chain.errors import Reverted
from piecework.client.automations.errors import AutomationRefused

_AT_CREATION = "A variable's `start` is computed at once, and"
_SENTENCES = {
    "UnknownJob": "No automation has that id",
    "NotPending": "It has ended",
    "AlreadyExpired": "Its duration has run out. `piecework automation evict` returns its money",
    "NotExpired": "Its duration has not run out. Its owner may delete it",
    "NotEnded": "It has not ended. Its owner may delete it",
    "NotTheOwner": "It belongs to another wallet",
    "StaleDefinition": "It has just been updated. Look at it, and try again",
    "RewardLowered": "A reward never goes down, at any base fee",
    "RewardTooLow": "The reward is under the registry's minimum",
    "RunsUsedUp": "`runs` counts the runs so far too, so it must be above their number",
    "BudgetTooLow": "The budget does not pay for one run",
    "InvalidDuration": "The duration is past the registry's limit",
    "FeeAboveMax": "The fees are above the most that you agreed to. See `estimate`",
    "AccountInUse": "Another automation has had the account of that salt. Choose a new salt",
    "NeedsOwnAccount": (
        "It has no account of its own. Only one that is created with `fund` or `sweep` has"
    ),
    "TooManyTokens": "It lists too many tokens or compute jobs, its earlier versions' included",
    "ComputeCannotRecur": "An automation that starts a compute job cannot recur",
    "ComputeJobRunning": "Its compute job has not ended, and the money stays until it has",
    "GasTooHigh": "Its `gas` and its reads would not fit one transaction",
    "KeepersRequired": "A check that cannot run on chain needs `keepers`",
    "UnknownVersion": "This registry does not read the definitions that this piecework writes",
    "ReadFailed": f"{_AT_CREATION} a read that it uses fails today",
    "Overflow": f"{_AT_CREATION} it overflows",
    "DivisionByZero": f"{_AT_CREATION} it divides by zero",
    "InvalidRecipient": "Tokens that are sent there are lost. Name a wallet",
}


def is_registry_error(revert: Reverted) -> bool:
    """Return whether the registry reverted, and not a token, which an approval may fix."""
    return revert.name in _SENTENCES


def error_for_revert(purpose: str, revert: Reverted) -> AutomationRefused:
    if revert.name in _SENTENCES:
        return error_for_code(purpose, revert.name)
    return AutomationRefused(f"Cannot {purpose}. It reverts: {revert.message}", revert.name)


def error_for_code(purpose: str, code: str, automation: int | None = None) -> AutomationRefused:
    """Return the error for a registry's code. `automation` is a conflicting one."""
    detail = code if automation is None else f"{code}: automation {automation}"
    return AutomationRefused(f"Cannot {purpose}. {_SENTENCES[code]} ({detail}).", code)
