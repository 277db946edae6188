"""An automation's state, reads and verdicts, shared by the SDK, the keeper and the node."""
