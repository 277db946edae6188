"""How often a server looks for cycles among its objects."""

import gc

# A run of blocks or a batch of jobs makes tens of thousands of objects and few cycles. At Python's
# usual threshold, looking took a quarter of the indexer's time and a sixth of a busy worker's.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def collect_garbage_rarely() -> None:
    """Raise the collector's threshold. It affects the whole process, so the SDK leaves it alone."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
