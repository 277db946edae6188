"""Indexes providers, models, asks and fees."""

from sqlalchemy import Connection, delete, insert

from piecework.chain.abi.events import Event
from piecework.node.indexer.handlers.base import ALL_OTHERS, BlockRange, Handler, Values
from piecework.node.indexer.tables import catalog_events


class CatalogHandler(Handler):
    EVENTS = (
        ("job_registry", ALL_OTHERS),
        ("provider_registry", ALL_OTHERS),
        ("ask_registry", ALL_OTHERS),
    )

    def __init__(self, blocks: BlockRange) -> None:
        super().__init__(blocks)
        self._rows: list[Values] = []

    def handle(self, event: Event) -> None:
        name, args = event.name, event.args
        if self.blocks.catalog.apply(name, args):
            self.blocks.catalog_events.append((name, args))
            self._rows.append(
                {"block": event.block, "log_index": event.log_index, "name": name, "args": args}
            )

    def write(self, db: Connection) -> None:
        if self._rows:
            db.execute(insert(catalog_events), self._rows)

    @staticmethod
    def roll_back(db: Connection, block: int) -> None:
        db.execute(delete(catalog_events).where(catalog_events.c.block > block))
