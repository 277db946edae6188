"""A seeded simulation of the whole system under faults. See docs/internals/testing.md."""
