"""Prometheus metrics, read from a part's own state at the moment of a scrape."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, TypeVar

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from piecework.protocol.errors import PieceworkError

log = logging.getLogger(__name__)

T = TypeVar("T")

# One number, or one for each label or tuple of labels. None is a value that is not known now.
Values = float | None | Mapping[Any, float | None]

# Prometheus gives up on a scrape after 10 s, and an outage is when the other metrics matter most.
_READ_TIMEOUT_SECS = 3


def gauge(name: str, help_text: str, values: Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"piecework_{name}", help_text, labels=labels), values)


def counter(name: str, help_text: str, values: Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"piecework_{name}", help_text, labels=labels), values)


async def if_known(reading: Awaitable[T]) -> T | None:
    """Return a reading, or None if it fails or is slow: a stale value would hide the fault."""
    try:
        return await asyncio.wait_for(reading, _READ_TIMEOUT_SECS)
    except (PieceworkError, TimeoutError) as error:
        log.debug("A metric is left out: %r", error)
        return None


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    samples: Iterable[tuple[Any, float | None]]
    samples = values.items() if isinstance(values, Mapping) else [((), values)]
    for key, value in samples:
        if value is not None:
            family.add_metric(list(map(str, key if isinstance(key, tuple) else (key,))), value)
    return family
