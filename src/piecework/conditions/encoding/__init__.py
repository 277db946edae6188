"""The bytes that the contracts read, as docs/automation-contracts.md lays them out."""
