"""What the keeper, the node and the commands all need to know about an automation."""
