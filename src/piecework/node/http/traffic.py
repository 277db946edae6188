"""Response counts and latencies by route. Paths are not kept: a caller can send any."""

import logging
from collections import Counter

from prometheus_client import Histogram
from starlette.types import Scope

log = logging.getLogger(__name__)

_METHODS = ("GET", "HEAD", "POST")


class Traffic:
    def __init__(self) -> None:
        self.responses: Counter[tuple[str, int]] = Counter()
        self.seconds = Histogram(
            "piecework_http_seconds",
            "From a request's headers to its response's, with any wait for a block or a job.",
            ["route"],
            buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100),
            registry=None,
        )

    def record(self, scope: Scope, status: int, seconds: float, request_id: str) -> None:
        is_known = "route" in scope and scope["method"] in _METHODS
        route = f"{scope['method']} {scope['route'].path}" if is_known else "other"
        self.responses[route, status] += 1
        self.seconds.labels(route).observe(seconds)
        log.log(
            logging.ERROR if status == 500 else logging.DEBUG,
            "Responded to %(route)s with %(status)d in %(seconds).3f s, as request %(request_id)s.",
            {"route": route, "status": status, "seconds": seconds, "request_id": request_id},
        )
