"""An event reaches the handler of its own contract, and no other."""

from types import SimpleNamespace

import pytest

from piecework.node.indexer.dispatch import EventRouter
from piecework.node.indexer.handlers.base import ALL_OTHERS

ADDRESSES = SimpleNamespace(jobs="0x01", channels="0x02", absent=None)


def handler_of(*events):
    class Recorder:
        EVENTS = events

        def __init__(self, blocks):
            self.seen = []
            self.handle = self.seen.append

    return Recorder


def event(address, name):
    return SimpleNamespace(address=address, name=name)


def test_an_event_is_routed_by_its_contract_and_its_name():
    routes = [("jobs", ALL_OTHERS), ("jobs", "Ended"), ("channels", "Ended"), ("absent", "Ended")]
    router = EventRouter([handler_of(route) for route in routes], ADDRESSES)
    channel, job, fees = event("0x02", "Ended"), event("0x01", "Ended"), event("0x01", "Fees")

    handlers = router.dispatch([channel, job, fees], None)

    assert [handler.seen for handler in handlers] == [[fees], [job], [channel], []]


def test_an_event_with_no_handler_is_an_error():
    router = EventRouter([handler_of(("jobs", ALL_OTHERS))], ADDRESSES)
    with pytest.raises(NotImplementedError, match="the event Ended of 0x02"):
        router.dispatch([event("0x02", "Ended")], None)


def test_two_handlers_cannot_take_one_event():
    with pytest.raises(ValueError, match="the event Ended of jobs"):
        EventRouter([handler_of(("jobs", "Ended")), handler_of(("jobs", "Ended"))], ADDRESSES)
