"""Classifies the errors with which endpoints reject a transaction."""

import re
from enum import Enum, auto


class Rejection(Enum):
    """Why an endpoint did not take a transaction."""

    KNOWN = auto()
    NONCE_USED = auto()
    UNDERPRICED = auto()
    MIN_TIP = auto()
    TX_FEE_CAP = auto()
    NO_FUNDS = auto()
    BUSY = auto()
    INVALID = auto()
    UNRECOGNISED = auto()


# Clients share no error codes. These match messages with everything but their letters removed.
_WORDINGS = {
    Rejection.KNOWN: "alreadyknown|(?<!un)knowntransaction|already(imported|exists|in)",
    Rejection.NONCE_USED: "nonce(is)?toolow|oldnonce|noncehasalreadybeenused",
    Rejection.NO_FUNDS: "insufficient(funds|balance)|exceeds(account)?balance|enoughfunds",
    Rejection.MIN_TIP: "(price|fee|tip)below(configured)?minimum|tipcapminimumneeded",
    Rejection.TX_FEE_CAP: "exceedstheconfiguredcap",
    Rejection.UNDERPRICED: (
        "underpriced|(fee|price)(cap|is)?toolow|lessthanblockbasefee|replacementnotallowed"
        "|couldnotreplace|toolowforthenextblock"
    ),
    Rejection.BUSY: (
        "delegated|inflight|nonce(is)?toohigh|noncegap|pool(is)?full|ratelimit|toomany"
        "|accountlimit|authorityalreadyreserved"
    ),
    Rejection.INVALID: (
        "intrinsicgas|floordatagas|oversized|toolarge|exceedsblockgaslimit|gaslimittoohigh"
        "|initcodesize|invalid(sender|chainid|signature)|typenotsupported"
        "|requiresatleastgas"
    ),
}


def classify(message: str) -> Rejection:
    letters = re.sub("[^a-z]", "", message.lower())
    matches = (rejection for rejection, wording in _WORDINGS.items() if re.search(wording, letters))
    return next(matches, Rejection.UNRECOGNISED)
