"""From a signed operation to a mined transaction: checks, the outbox, batches, the answer."""
