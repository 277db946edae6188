"""Payment channels: what is signed, what is charged, and the encrypted frames. No I/O."""
