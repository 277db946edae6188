"""The whole stack on one machine, on a development chain."""
