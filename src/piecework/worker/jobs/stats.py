"""Job counters since the worker started, for its metrics."""

from collections import Counter

from prometheus_client import Histogram

from piecework.protocol.jobs import Order
from piecework.protocol.money import price


class JobStats:
    def __init__(self) -> None:
        self.claimed = 0
        self.settled = 0
        self.handed_back: Counter[str] = Counter()
        self.charged = 0
        self.seconds = Histogram(
            "piecework_worker_job_seconds",
            "Seconds from a job's claim to its settlement.",
            buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600),
            registry=None,
        )

    def record_settled(self, order: Order, completion_tok: int, seconds: float) -> None:
        self.settled += 1
        self.charged += price(order.rate_in, order.units_in, order.rate_out, completion_tok)
        self.seconds.observe(seconds)
