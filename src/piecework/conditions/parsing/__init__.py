"""From a document to a checked `Job`."""
