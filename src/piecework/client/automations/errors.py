"""The errors of the automations client."""

from piecework.protocol.errors import PieceworkError


class AutomationError(PieceworkError):
    """An error about one automation, whose id is `automation_id`."""

    def __init__(self, automation_id: int, message: str) -> None:
        super().__init__(message)
        self.automation_id = automation_id


class UnknownAutomation(AutomationError):
    """No automation has this id."""


class AutomationTimeout(AutomationError, TimeoutError):
    """The wait timed out. The automation is still pending."""


class PayloadUnconfirmed(AutomationError):
    """The automation exists, and the node has not confirmed that it stores its compute task."""


class AutomationRefused(PieceworkError):
    """A call reverts, so nothing changed. `code` is the contract's error, if any."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class TransactionUnknown(PieceworkError):
    """A transaction was sent and has not been seen in a block. It may yet be mined."""

    def __init__(self, purpose: str, tx_hash: str, cause: str | None = None) -> None:
        super().__init__(
            f"The transaction to {purpose}, {tx_hash}, was sent and has not been seen in a block. "
            "It may yet be mined: look at `piecework automation list` before you try again."
            + (f" {cause}" if cause else "")
        )
        self.tx_hash = tx_hash
