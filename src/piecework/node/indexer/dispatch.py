"""Routes each event to the handler for its contract and name."""

from collections.abc import Sequence
from typing import Any

from piecework.chain.abi.events import Event
from piecework.chain.deployment import Addresses
from piecework.node.indexer.handlers.base import ALL_OTHERS, BlockRange, Handler


class EventRouter:
    """The routing table of one deployment. Contracts reuse event names, so both are in its keys."""

    def __init__(self, handlers: Sequence[type[Handler]], addresses: Addresses) -> None:
        self._handlers = handlers
        self._routes: dict[tuple[str, str], type[Handler]] = {}
        for handler in handlers:
            for contract, name in handler.EVENTS:
                if (address := _address_of(addresses, contract)) is None:
                    continue
                if self._routes.setdefault((address, name), handler) is not handler:
                    raise ValueError(f"Two handlers take the event {name} of {contract}.")

    def dispatch(self, events: Sequence[Event], blocks: BlockRange) -> list[Handler]:
        """Hand out the events in order, and return the handlers, ready to write."""
        handlers, routes = {kind: kind(blocks) for kind in self._handlers}, self._routes
        for event in events:
            address = event.address
            kind = routes.get((address, event.name)) or routes.get((address, ALL_OTHERS))
            if kind is None:
                raise NotImplementedError(f"No handler takes the event {event.name} of {address}.")
            handlers[kind].handle(event)
        return list(handlers.values())


def _address_of(addresses: Any, path: str) -> Any:
    for name in path.split("."):
        addresses = addresses and getattr(addresses, name)
    return addresses
