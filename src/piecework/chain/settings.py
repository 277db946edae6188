"""What an operator chooses about the chain. Each field is a variable: `PIECEWORK_<NAME>`."""

import os
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from piecework.chain.tx.policy import DEFAULT_POLICY, GWEI, Policy
from piecework.protocol.errors import InvalidInput

MOST_CONFIRMATIONS = 10_000


@dataclass(frozen=True, slots=True)
class ChainSettings:
    confirmations: int | None = None
    """How many blocks, its own included, make a transaction safe. None leaves it to `Depth`."""
    max_fee_per_gas: int = DEFAULT_POLICY.max_fee_per_gas
    max_priority_fee_per_gas: int = DEFAULT_POLICY.max_priority_fee_per_gas

    @classmethod
    def from_environment(cls) -> Self:
        readers = {
            "confirmations": _blocks,
            "max_fee_per_gas": _wei,
            "max_priority_fee_per_gas": _wei,
        }
        given = {}
        for name, read in readers.items():
            variable = f"PIECEWORK_{name.upper()}"
            if text := os.environ.get(variable, "").strip():
                try:
                    given[name] = read(text)
                except ValueError as error:
                    raise InvalidInput(f"The setting {variable} is wrong: {error}.") from None
        return cls(**given)

    def policy(self) -> Policy:
        return Policy(
            confirmations=self.confirmations,
            max_fee_per_gas=self.max_fee_per_gas,
            max_priority_fee_per_gas=self.max_priority_fee_per_gas,
        )


def _blocks(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MOST_CONFIRMATIONS:
        raise ValueError(
            f"give a number of blocks from 1, which means mined, to {MOST_CONFIRMATIONS}"
        )
    return int(text)


def _wei(text: str) -> int:
    # The unit is required, since either reading of a bare number is wrong by nine digits.
    if found := re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) *(g?)wei", text.lower()):
        wei = Fraction(found[1]) * (GWEI if found[2] else 1)
        if wei.denominator == 1 and wei > 0:
            return wei.numerator
    raise ValueError("give an amount of at least 1 wei with its unit, such as 2.5gwei or 900wei")
