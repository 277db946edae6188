"""The operator's settings for confirmations and fee caps."""

import re
from fractions import Fraction

from pydantic import field_validator

from piecework.chain.tx.policy import DEFAULT_POLICY, GWEI, Policy
from piecework.runtime.settings import Settings

MOST_CONFIRMATIONS = 10_000


class ChainSettings(Settings):
    confirmations: int | None = None
    """The blocks, its own included, after which a transaction counts as permanent. A number that
    you set is always waited for. The default is 12 or a finalized block, whichever comes first,
    and 1 on the development chain or any anvil that mines only for transactions."""
    max_fee_per_gas: int = DEFAULT_POLICY.max_fee_per_gas
    """The cap on the fee per gas, tip included, with its unit, as in `0.5gwei` or `900wei`."""
    max_priority_fee_per_gas: int = DEFAULT_POLICY.max_priority_fee_per_gas
    """The cap on the tip, with its unit."""

    @field_validator("confirmations", mode="before")
    @classmethod
    def _parse_blocks(cls, value: object) -> object:
        if isinstance(value, str) and not (
            re.fullmatch("[0-9]{1,9}", value) and 1 <= int(value) <= MOST_CONFIRMATIONS
        ):
            raise ValueError(
                f"give a number of blocks from 1, which means mined, to {MOST_CONFIRMATIONS}"
            )
        return value

    @field_validator("max_fee_per_gas", "max_priority_fee_per_gas", mode="before")
    @classmethod
    def _parse_wei(cls, value: object) -> object:
        return _wei(value) if isinstance(value, str) else value

    def policy(self) -> Policy:
        return Policy(**dict(self))


def _wei(text: str) -> int:
    # The unit is required, since either reading of a bare number is wrong by nine digits.
    if found := re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) *(g?)wei", text.lower()):
        wei = Fraction(found[1]) * (GWEI if found[2] else 1)
        if wei.denominator == 1 and wei > 0:
            return wei.numerator
    raise ValueError("give an amount of at least 1 wei with its unit, such as 2.5gwei or 900wei")
