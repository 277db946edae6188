"""The routes that read the index of channels."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from piecework.chain.errors import ChainError
from piecework.chain.rpc.client import Rpc
from piecework.node.auth.callers import Callers
from piecework.node.channels import channel_queries
from piecework.node.channels.channel_queries import ChannelRow, ChannelTransaction
from piecework.node.channels.errors import no_channels
from piecework.node.db.database import Database
from piecework.node.errors import not_found
from piecework.node.http.codec import Codec
from piecework.node.index_view import IndexView
from piecework.node.market.catalog_routes import OptionalId
from piecework.protocol.wire import channels as wire
from piecework.protocol.wire.base import Address, Hash

_PAGE_SIZE = 100

ChannelId = Annotated[Hash, Path()]
OptionalAddress = Annotated[Address | None, Query()]
Limit = Annotated[int, Query(ge=1, le=1000)]


def routes(
    database: Database,
    index: IndexView,
    rpc: Rpc,
    callers: Callers,
    codec: Codec,
    *,
    is_deployed: bool,
) -> APIRouter:
    async def can_serve() -> None:
        if not is_deployed:
            raise no_channels()
        index.require_ready()

    router = APIRouter(tags=["channels"], dependencies=[Depends(can_serve)])

    @router.get("/v1/channels", response_model=wire.ChannelPage)
    async def list_channels(
        payer: OptionalAddress = None,
        authorizer: OptionalAddress = None,
        provider: OptionalId = None,
        after: Annotated[Hash | None, Query()] = None,
        limit: Limit = _PAGE_SIZE,
    ) -> Response:
        """List this market's channels by id, emptied ones included."""
        given = {"payer": payer, "payer_authorizer": authorizer, "provider_id": provider}
        filters = {column: value for column, value in given.items() if value is not None}
        block = index.block
        rows = await database.read(channel_queries.page, filters, after or "", limit + 1)
        shown, last = rows[:limit], rows[limit - 1].id if len(rows) > limit else None
        return codec.response(
            wire.ChannelPage(channels=list(map(_view, shown)), next=last, as_of_block=block)
        )

    @router.get("/v1/channels/{channel_id}", response_model=wire.OneChannel)
    async def get_channel(channel_id: ChannelId) -> Response:
        block = index.block
        view = _view(await find(channel_id))
        return codec.response(wire.OneChannel(**dict(view), as_of_block=block))

    @router.get("/v1/channels/{channel_id}/transactions", response_model=wire.ChannelSteps)
    async def list_transactions(
        channel_id: ChannelId, request: Request, offset: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        """List a channel's transactions with their gas, and the payouts of its claims."""
        block, end = index.block, offset + _PAGE_SIZE
        found = await database.read(channel_queries.transactions, await find(channel_id))
        steps = [await step_of(each, request) for each in found[offset:end]]
        more = end if len(found) > end else None
        return codec.response(wire.ChannelSteps(steps=steps, next=more, as_of_block=block))

    async def find(channel_id: str) -> ChannelRow:
        row = (await database.read(channel_queries.by_id, [channel_id])).get(channel_id)
        if row is None:
            raise not_found("This market has no channel with that id.", "channel_not_found")
        return row

    async def step_of(transaction: ChannelTransaction, request: Request) -> wire.ChannelStep:
        async with callers.reading_chain(request, 1):
            mined = await rpc.call("eth_getTransactionReceipt", transaction.tx_hash)
        if mined is None:
            raise ChainError("The endpoint has no receipt for the transaction.")
        gas = int(mined["gasUsed"], 16)
        return wire.ChannelStep(
            events=transaction.events,
            block=transaction.block,
            tx_hash=transaction.tx_hash,
            tx_gas=gas,
            tx_channels=transaction.channels,
            gas=-(-gas // transaction.channels),
        )

    return router


def _view(row: ChannelRow) -> wire.IndexedChannel:
    status = row.status
    return wire.IndexedChannel(
        id=row.id,
        provider_id=row.provider_id,
        fee_bps=row.fee_bps,
        config=row.config,
        balance=status.balance,
        total_claimed=status.total_claimed,
        withdraw_amount=status.withdraw_amount,
        withdrawable_at=status.withdrawable_at,
        closable_at=status.closable_at,
    )
