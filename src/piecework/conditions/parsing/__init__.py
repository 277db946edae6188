"""The parser: from a document tree to a type-checked `Job`."""
