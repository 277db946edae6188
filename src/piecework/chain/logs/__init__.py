"""Following logs through reorgs, and detecting logs that an endpoint left out."""
