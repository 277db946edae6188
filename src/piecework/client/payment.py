"""The choice between a payment channel and an escrowed job."""

from typing import Literal

from piecework.protocol.errors import InvalidInput
from piecework.runtime.settings import Settings

PaymentMethod = Literal["auto", "channel", "job"]


class PaymentSettings(Settings):
    payment: PaymentMethod = "auto"
    """How the gateway and `batch run` pay: `channel`, `job`, or `auto`, which is a channel if a
    provider of the model offers one, and otherwise an escrowed job."""


def resolve_payment(given: PaymentMethod | None, *, prepaid: bool) -> PaymentMethod:
    """Return `given`, or else the environment's method. The prepaid balance pays only for jobs."""
    if prepaid and given == "channel":
        raise InvalidInput(
            "The prepaid balance pays only for jobs. Leave out --prepaid or --payment channel."
        )
    return "job" if prepaid else PaymentSettings.from_environment(payment=given).payment
