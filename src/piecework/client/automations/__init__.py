"""The owner's side of automations."""
