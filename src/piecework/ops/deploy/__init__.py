"""`piecework deploy`: the plan, the sending that survives interruption, and what is written."""
