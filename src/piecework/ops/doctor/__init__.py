"""What `piecework deploy` and `piecework doctor` ask of a chain. Nothing here sends anything."""
