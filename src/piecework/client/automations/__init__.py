"""The automations SDK: creating, updating and inspecting an owner's automations."""
