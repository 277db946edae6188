"""The accounts of sponsored gas, which admission, the relay and the indexer all keep."""
