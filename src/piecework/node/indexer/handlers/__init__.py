"""The event handlers. To index another contract, add a module here and list its handler."""

from piecework.node.indexer.handlers.automations import AutomationHandler
from piecework.node.indexer.handlers.base import Handler
from piecework.node.indexer.handlers.catalog import CatalogHandler
from piecework.node.indexer.handlers.channels import ChannelHandler
from piecework.node.indexer.handlers.jobs import JobHandler

# They write in this order.
HANDLERS: tuple[type[Handler], ...] = (
    CatalogHandler,
    JobHandler,
    AutomationHandler,
    ChannelHandler,
)
