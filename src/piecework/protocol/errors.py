"""The root of every error that is expected, as opposed to a bug."""


class PieceworkError(Exception):
    """A failure whose message names the cause and, where there is one, the way out.

    Messages never hold a key, a payload's plaintext or an RPC URL, so they are safe to log.
    """


class InvalidInput(PieceworkError, ValueError):
    """A value that a caller gave cannot be used."""


def first_error(error: BaseException) -> BaseException:
    """Return the first error in an exception group, so that callers can catch it by its class."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
