"""From YAML, JSON or Python values to a tree of text that remembers where each piece was."""
