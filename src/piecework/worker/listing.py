"""A served model as the chain knows it, and the asks that publish its prices."""

from collections.abc import Sequence
from dataclasses import dataclass

from piecework.protocol.jobs import Ask
from piecework.worker.models import ServedModel


@dataclass(frozen=True)
class Listing:
    """A served model with its on-chain ids, and its rates in atomic units."""

    model: ServedModel
    provider_id: int
    model_id: int
    rate_in: int
    rate_out: int
    slas: tuple[int, ...]

    @property
    def asks(self) -> list[Ask]:
        return [Ask(self.model_id, sla, self.rate_in, self.rate_out) for sla in self.slas]


def ask_changes(published: Sequence[Ask], wanted: Sequence[Ask]) -> list[Ask]:
    """Return the quotes that turn `published` into `wanted`. Zero rates withdraw an ask."""
    kept = {(ask.model_id, ask.sla) for ask in wanted}
    withdrawn = [Ask(a.model_id, a.sla, 0, 0) for a in published if (a.model_id, a.sla) not in kept]
    return withdrawn + [ask for ask in wanted if ask not in published]
