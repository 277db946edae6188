"""The bytes that the contracts read, as docs/internals/formats.md lays them out."""
