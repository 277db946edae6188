"""Indexes this market's payment channels. x402's escrow has other people's too."""

from functools import lru_cache

from sqlalchemy import Connection

from piecework.chain.abi.events import Event
from piecework.node.channels import channel_queries
from piecework.node.channels.channel_queries import IndexedTerms
from piecework.node.indexer.handlers.base import ALL_OTHERS, BlockRange, Handler
from piecework.protocol.channels.signing import ChannelDomains
from piecework.protocol.ids import to_hex


class ChannelHandler(Handler):
    EVENTS = (("channels.escrow", ALL_OTHERS), ("channels.router", ALL_OTHERS))

    def __init__(self, blocks: BlockRange) -> None:
        super().__init__(blocks)
        self._events: list[Event] = []
        self._settlements: list[Event] = []
        self._ours: dict[str, IndexedTerms] = {}

    def handle(self, event: Event) -> None:
        args = event.args
        if "channelId" in args:
            self._events.append(event)
            if terms := self._terms_in(event):
                self._ours[to_hex(args["channelId"])] = terms
        elif event.name == "Settled" and args["sender"] == args["receiver"]:
            self._settlements.append(event)

    def write(self, db: Connection) -> None:
        channel_queries.apply(db, self._events, self._ours)
        channel_queries.add_payouts(db, self._settlements)

    @staticmethod
    def roll_back(db: Connection, block: int) -> None:
        channel_queries.roll_back(db, block)

    def _terms_in(self, event: Event) -> IndexedTerms | None:
        if event.name == "ChannelFunded":
            return IndexedTerms(*event.args["deposit"][:3])
        if event.name != "ChannelCreated":
            return None
        # The router may learn of a channel only after a deposit straight to the escrow.
        config, catalog = event.args["config"], self.blocks.catalog
        fee_bps = catalog.fees.fee_bps
        payouts = _payouts(self.blocks.channel_domains, len(catalog.providers), fee_bps)
        provider_id = payouts.get(config[2])
        return None if provider_id is None else IndexedTerms(provider_id, fee_bps, config)


@lru_cache(maxsize=4)
def _payouts(domains: ChannelDomains, providers: int, fee_bps: int) -> dict[str, int]:
    """Return the providers' ids, which count from 1, by their payout contracts."""
    return {domains.payout_of(each, fee_bps): each for each in range(1, providers + 1)}
