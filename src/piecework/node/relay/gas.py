"""What batches have needed, so that the next need not be estimated.

An endpoint estimates by running a call many times over. A batch is previewed anyway, and a
preview that passes within a guessed amount of gas shows just as well that the amount is enough.
"""

from piecework.chain.tx.policy import MAX_TRANSACTION_GAS

_HEADROOM_PERCENT = 10


class GasGuesses:
    def __init__(self) -> None:
        # A batch's fixed gas is shared by its lines, so only batches of like size are compared.
        self._for_each_line: dict[tuple[str, int], int] = {}

    def guess(self, kind: str, lines: int) -> int | None:
        each = self._for_each_line.get((kind, lines.bit_length()))
        if each is None:
            return None
        return min(each * lines * (100 + _HEADROOM_PERCENT) // 100, MAX_TRANSACTION_GAS)

    def learn(self, kind: str, lines: int, estimate: int) -> None:
        self._for_each_line[kind, lines.bit_length()] = -(-estimate // lines)
