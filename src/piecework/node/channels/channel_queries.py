"""Reads and writes the index of channels."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, delete, func, insert, select, tuple_, update

from piecework.chain.abi.events import Event
from piecework.node.channels.status import IndexedState
from piecework.node.channels.tables import channel_events, channel_payouts, channel_router, channels
from piecework.node.db.bulk import chunks
from piecework.protocol.channels.signing import ChannelConfig
from piecework.protocol.ids import to_hex

_channel, _event, _payout = channels.c, channel_events.c, channel_payouts.c
# A deposit straight to the escrow is followed, but makes no channel of this market by itself.
_REGISTERED = select(channels).where(_channel.deposits > 0)


class IndexedTerms(NamedTuple):
    provider_id: int
    fee_bps: int
    config: Sequence[Any]
    """The `ChannelConfig`'s fields, in the contract's order."""


class ChannelRow(NamedTuple):
    id: str
    provider_id: int
    fee_bps: int
    config: ChannelConfig
    status: IndexedState


class ChannelTransaction(NamedTuple):
    block: int
    tx_hash: str
    events: list[str]
    channels: int
    """How many channels share it."""


def by_id(db: Connection, ids: Collection[str]) -> dict[str, ChannelRow]:
    return {row.id: _row_of(row) for row in db.execute(_REGISTERED.where(_channel.id.in_(ids)))}


def page(db: Connection, filters: Mapping[str, object], after: str, size: int) -> list[ChannelRow]:
    """Return, in order of id, the channels whose columns have the values of `filters`."""
    query = _REGISTERED.filter_by(**filters).where(_channel.id > after)
    return list(map(_row_of, db.execute(query.order_by(_channel.id).limit(size))))


def closing(db: Connection, until: int) -> list[ChannelRow]:
    """Return the open channels whose requested close is due by that time."""
    query = _REGISTERED.where(_channel.is_open.is_(True), _channel.closable_at <= until)
    return list(map(_row_of, db.execute(query)))


def next_closing(db: Connection) -> int | None:
    """Return the earliest time at which an open channel can be closed."""
    at: int | None = db.scalar(
        select(func.min(_channel.closable_at)).where(_channel.is_open.is_(True))
    )
    return at


def has_any(db: Connection, receiver: str) -> bool:
    """Return whether a payout contract has a channel, and therefore exists."""
    return db.execute(_REGISTERED.filter_by(receiver=receiver).limit(1)).first() is not None


def payouts_left(db: Connection, receiver: str, self_paying: int) -> int:
    """Return how many more payouts the deposits cover. One of `self_paying` or more uses none."""
    deposits = db.scalar(select(func.sum(_channel.deposits)).filter_by(receiver=receiver))
    small = select(func.count()).where(_payout.receiver == receiver, _payout.amount < self_paying)
    return int(deposits or 0) - db.execute(small).scalar_one()


def transactions(db: Connection, channel: ChannelRow) -> list[ChannelTransaction]:
    """Return a channel's transactions in order, with the payout that followed each claim."""
    own = select(channel_events).filter_by(channel_id=channel.id)
    found: dict[str, ChannelTransaction] = {}
    for event in db.execute(own.order_by(_event.block, _event.log_index)).all():
        if event.tx_hash not in found:
            same = (_event.block == event.block, _event.tx_hash == event.tx_hash)
            count = db.scalar(select(func.count(_event.channel_id.distinct())).where(*same)) or 1
            found[event.tx_hash] = ChannelTransaction(event.block, event.tx_hash, [], count)
        found[event.tx_hash].events.append(event.name)
        if event.name == "Claimed" and (payout := _payout_of(db, channel.config.receiver, event)):
            found.setdefault(payout.tx_hash, payout)
    return sorted(found.values(), key=lambda transaction: transaction.block)


def _payout_of(db: Connection, receiver: str, claim: Row[Any]) -> ChannelTransaction | None:
    payouts = select(channel_payouts).filter_by(receiver=receiver)
    later = payouts.where(_place(_payout) > (claim.block, claim.log_index))
    if (
        payout := db.execute(later.order_by(_payout.block, _payout.log_index).limit(1)).first()
    ) is None:
        return None
    end = (payout.block, payout.log_index)
    earlier = payouts.where(_place(_payout) < end).order_by(
        _payout.block.desc(), _payout.log_index.desc()
    )
    before = db.execute(earlier.limit(1)).first()
    start = (before.block, before.log_index) if before else (0, 0)
    claimed = (
        select(func.count(_event.channel_id.distinct()))
        .join_from(channel_events, channels, _channel.id == _event.channel_id)
        .where(_channel.receiver == receiver, _event.name == "Claimed")
        .where(_place(_event) > start, _place(_event) < end)
    )
    return ChannelTransaction(payout.block, payout.tx_hash, ["Settled"], db.scalar(claimed) or 1)


def apply(db: Connection, events: Sequence[Event], ours: Mapping[str, IndexedTerms]) -> None:
    """Store the events of the channels that are indexed or in `ours`, and ignore the others."""
    ids = [to_hex(event.args["channelId"]) for event in events]
    stored = {
        row.id: IndexedState(**row.state)
        for some in chunks(set(ids))
        for row in db.execute(select(_channel.id, _channel.state).where(_channel.id.in_(some)))
    }
    states, rows = dict.fromkeys(ours, IndexedState()) | stored, []
    for channel_id, event in zip(ids, events, strict=True):
        if channel_id in states:
            states[channel_id] = state = states[channel_id].after(event)
            facts = {"channel_id": channel_id, "name": event.name, "state": vars(state)}
            rows.append(_position_of(event) | facts)
    for channel_id, state in states.items():
        if channel_id in stored:
            db.execute(update(channels).filter_by(id=channel_id), _columns_of(state))
        else:
            terms = ours[channel_id]
            parties = zip(("payer", "payer_authorizer", "receiver"), terms.config, strict=False)
            row = {"id": channel_id, **terms._asdict(), **dict(parties), **_columns_of(state)}
            db.execute(insert(channels), row)
    if rows:
        db.execute(insert(channel_events), rows)


def add_payouts(db: Connection, settlements: Sequence[Event]) -> None:
    """Store the `Settled` events of this market's payout contracts."""
    receivers = select(_channel.receiver).distinct()
    ours = {
        receiver
        for some in chunks({event.args["receiver"] for event in settlements})
        for receiver in db.scalars(receivers.where(_channel.receiver.in_(some)))
    }
    rows = [
        _position_of(event) | {"receiver": event.args["receiver"], "amount": event.args["amount"]}
        for event in settlements
        if event.args["receiver"] in ours
    ]
    if rows:
        db.execute(insert(channel_payouts), rows)


def roll_back(db: Connection, block: int) -> None:
    changed = db.scalars(select(_event.channel_id).where(_event.block > block).distinct()).all()
    db.execute(delete(channel_events).where(_event.block > block))
    db.execute(delete(channel_payouts).where(_payout.block > block))
    newest = select(_event.state).order_by(_event.block.desc(), _event.log_index.desc())
    for channel_id in changed:
        if (state := db.scalar(newest.where(_event.channel_id == channel_id).limit(1))) is None:
            db.execute(delete(channels).filter_by(id=channel_id))
        else:
            db.execute(
                update(channels).filter_by(id=channel_id), _columns_of(IndexedState(**state))
            )


def indexed_router(db: Connection) -> str | None:
    router: str | None = db.scalar(select(channel_router.c.address))
    return router


def start_over(db: Connection, router: str | None) -> None:
    """Empty the index of channels, and note the router that it follows from now on."""
    for table in (channels, channel_events, channel_payouts, channel_router):
        db.execute(delete(table))
    if router is not None:
        db.execute(insert(channel_router), {"address": router})


def _place(columns: Any) -> Any:
    return tuple_(columns.block, columns.log_index)


def _position_of(event: Event) -> dict[str, Any]:
    return {"block": event.block, "log_index": event.log_index, "tx_hash": event.tx_hash}


def _columns_of(state: IndexedState) -> dict[str, Any]:
    repeated = {name: getattr(state, name) for name in ("deposits", "is_open", "closable_at")}
    return {"state": vars(state), **repeated}


def _row_of(row: Row[Any]) -> ChannelRow:
    *fields, salt = row.config
    named = dict(zip(ChannelConfig.model_fields, (*fields, to_hex(salt)), strict=True))
    config = ChannelConfig(**named)
    return ChannelRow(row.id, row.provider_id, row.fee_bps, config, IndexedState(**row.state))
