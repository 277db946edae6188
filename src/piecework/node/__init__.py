"""The node: it relays signed operations, indexes the chain and stores sealed payloads."""
