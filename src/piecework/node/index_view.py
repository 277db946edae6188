"""What each process holds of the index in memory, and whether it is fit to serve from."""

from piecework.node.catalog import Catalog
from piecework.node.cluster.sync_status import SyncStatus, public_message
from piecework.node.errors import api_error, chain_unreachable

BEFORE_GENESIS = -1


def new_jobs_topic(model_id: int) -> tuple[str, int]:
    """Return the wake-up topic for a model's new jobs. A job's own topic is its id."""
    return ("book", model_id)


class IndexView:
    """The catalog and the last indexed block. Only the indexer assigns to it."""

    def __init__(self, sync: SyncStatus) -> None:
        self._sync = sync
        self.catalog = Catalog()
        """Replaced and never changed, so a reference to it is a consistent snapshot."""
        self.block = BEFORE_GENESIS
        self.rollbacks = 0
        """Rises whenever what was read from the index earlier may no longer hold."""

    def require_ready(self) -> None:
        """Raise a 503 unless the index is in step with the chain."""
        status = self._sync.status
        if status.reason == "chain_unreachable":
            raise chain_unreachable()
        if not status.ready:
            message = f"{public_message(status.reason)} Try again shortly."
            raise api_error(503, "not_ready", message, status.reason)

    async def ready(self) -> None:
        """Call `require_ready` as a route's dependency. FastAPI would run that one in a thread."""
        self.require_ready()
