"""The root of every error that is expected, as opposed to a bug."""


class PieceworkError(Exception):
    """A failure whose message names the cause and, where there is one, the way out.

    Messages never hold a key, a payload's plaintext or an RPC URL, so they are safe to log.
    """


class InvalidInput(PieceworkError, ValueError):
    """A value that a caller gave cannot be used."""
