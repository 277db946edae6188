"""The HTTP API. Handlers parse, call the node and write the answer; they hold no SQL."""
