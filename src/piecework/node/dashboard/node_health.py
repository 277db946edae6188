"""The node's health as the pages put it, from what `/readyz` reports. No I/O."""

from typing import NamedTuple

from piecework.node.dashboard.formats import counted
from piecework.protocol.wire.discovery import Readiness


class Notice(NamedTuple):
    code: str
    """That of its cause in `/readyz`."""
    tone: str
    title: str
    text: str = ""


_STOPPED = ("bad", "The chain has stopped")
_WAITING = Notice("chain_unreachable", "warn", "Waiting for the chain", "Its endpoint is silent.")
_INDEXER = {
    "cold_start": ("warn", "First sync"),
    "trailing": ("warn", "Catching up"),
    "reorg": ("warn", "Following a reorg"),
    "chain_unreachable": ("bad", "Chain unreachable"),
    "head_stuck": _STOPPED,
    "index_mismatch": ("bad", "Differs from the contracts"),
    "no_leader": ("bad", "No leader"),
    "database_unavailable": ("bad", "Database unavailable"),
}
_RELAYER = {"relayer_funds": ("bad", "Needs funds"), "sender_stuck": ("bad", "Cannot send")}
_OTHERS = {"stopping": ("warn", "Stopping")}


def notices(readiness: Readiness, *, chain_answers: bool) -> list[Notice]:
    """Return a notice for each reason why the node is not ready, the gravest first."""
    known = _INDEXER | _RELAYER | _OTHERS
    found = []
    for cause in readiness.causes:
        (tone, title), text = known.get(cause.code, ("bad", "Not taking work")), cause.message
        # The index holds all that the endpoint has, so it is not the one that is behind.
        if cause.code == "trailing" and not readiness.lag:
            tone, title = _STOPPED
            text = "No recent block has come. If the chain does run, the RPC endpoint is behind it."
        elif cause.code in ("cold_start", "trailing") and readiness.lag:
            text = f"The node's index is {counted(readiness.lag, 'block')} behind the chain."
        found.append(Notice(cause.code, tone, title, text))
    # The node takes a minute of timeouts to give up on an endpoint that hangs.
    if not (chain_answers or any(each.code in _INDEXER for each in found)):
        found.append(_WAITING)
    return found


def indexer_state(found: list[Notice]) -> Notice:
    faults = (each for each in found if each.code in _INDEXER)
    return next(faults, Notice("ready", "good", "In sync"))


def relayer_state(found: list[Notice], queued: int) -> Notice:
    if fault := next((each for each in found if each.code in _RELAYER), None):
        return fault
    if found:
        return Notice(found[0].code, "warn", "Waiting")
    return Notice("ready", "good", "Sending" if queued else "Ready")
